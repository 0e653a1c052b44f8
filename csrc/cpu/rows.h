// The kernels that work on one row at a time; kernels.h says what each does. Included through isa.h only.

INLINE void convert(const char* source, Dtype dtype, Index n, float* target) {
  each_vector(n, [=](Index i, auto count) { store(target + i, load(source, dtype, i, count), count); });
}

inline const float* read(const char* source, Dtype dtype, Index n, float* spare) {
  if (dtype == Dtype::float32) return reinterpret_cast<const float*>(source);
  convert(source, dtype, n, spare);
  return spare;
}

void write(const float* source, Index n, char* target, Dtype dtype) {
  each_vector(n, [=](Index i, auto count) { store(target, dtype, i, load(source + i, count), count); });
}

void add(float* total, float scale, const char* source, Dtype dtype, Index n) {
  each_vector(n, [=](Index i, auto count) {
    store(total + i, load(total + i, count) + scale * load(source, dtype, i, count), count);
  });
}

float dot(const char* a, const char* b, Dtype dtype, Index n) {
  Floats total{};
  each_vector(n, [&](Index i, auto count) { total += load(a, dtype, i, count) * load(b, dtype, i, count); });
  return sum(total);
}

struct Point {
  Floats value, slope;
};

INLINE Point sigmoid(Floats x) {
  const Floats small = exp_negative(-magnitude(x)), large = 1.f / (1.f + small);
  return {select(x < 0.f, small * large, large), small * large * large};
}

// The normal distribution function, from a Chebyshev fit of erfc with a relative error of 1.2e-7
// (Numerical Recipes, section 6.2).
INLINE Point normal_cdf(Floats x) {
  const Floats t = 1.f / (1.f + 0.353553391f * magnitude(x)), exponent = -0.5f * x * x;
  Floats fit = splat(0.17087277f);
  for (float term : {-0.82215223f, 1.48851587f, -1.13520398f, 0.27886807f, -0.18628806f, 0.09678418f,
                     0.37409196f, 1.00002368f, -1.26551223f}) {
    fit = fit * t + term;
  }
  const Floats tail = 0.5f * t * exp_negative(exponent + fit);
  return {select(x < 0.f, tail, 1.f - tail), 0.398942280f * exp_negative(exponent)};
}

INLINE Point evaluate(Function function, Floats x) {
  if (function == Function::relu || function == Function::squared_relu) {
    const Floats positive = select(x <= 0.f, Floats{}, x);
    if (function == Function::squared_relu) return {positive * positive, 2.f * positive};
    return {positive, select(x <= 0.f, Floats{}, splat(1))};
  }
  Point weight;  // The others are x times a weight that rises from 0 to 1.
  if (function == Function::silu) {
    weight = sigmoid(x);
  } else if (function == Function::quick_gelu) {
    weight = sigmoid(1.702f * x);
    weight.slope *= 1.702f;
  } else if (function == Function::gelu) {
    weight = normal_cdf(x);
  } else {  // (1 + tanh u) / 2 is sigmoid(2u).
    constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;
    weight = sigmoid(x * (kLinear + kCubic * x * x));
    weight.slope *= kLinear + 3 * kCubic * x * x;
  }
  return {x * weight.value, weight.value + x * weight.slope};
}

constexpr float kNoLimit = std::numeric_limits<float>::infinity();

// The two factors of a gated activation. As in torch, NaN stays NaN, and the limit itself still has a slope.
INLINE Point gate_factor(Activation a, Floats x) {
  if (a.limit == kNoLimit) return evaluate(a.function, x);
  const Ints is_cut = x > a.limit;
  const Point point = evaluate(a.function, select(is_cut, splat(a.limit), x));
  return {point.value, select(is_cut, Floats{}, point.slope)};
}

INLINE Point up_factor(Activation a, Floats x) {
  if (a.limit == kNoLimit) return {x + a.offset, splat(1)};
  const Floats clamped = larger(splat(-a.limit), select(x > a.limit, splat(a.limit), x));
  return {clamped + a.offset, select(magnitude(x) > a.limit, Floats{}, splat(1))};
}

// body(a), compiled once more for SiLU with no clamp, the usual case, so that its loop has no branches.
template <class Body>
INLINE auto specialized(Activation a, const Body& body) {
  if (a.function == Function::silu && a.limit == kNoLimit) return body({Function::silu, a.offset, kNoLimit});
  return body(a);
}

void activate(Activation activation, const float* gate, const float* up, float scale, float* scaled,
              Index n) {
  specialized(activation, [=](Activation a) INLINED {
    each_vector(n, [=](Index i, auto count) INLINED {
      const Floats value = gate_factor(a, load(gate + i, count)).value;
      store(scaled + i, scale * (up ? value * up_factor(a, load(up + i, count)).value : value), count);
    });
  });
}

float activate_backward(Activation activation, const float* gate, const float* up, float scale, float* z,
                        float* d_gate, float* d_up, Index n) {
  return specialized(activation, [=](Activation a) INLINED {
    Floats d_scale{};
    each_vector(n, [&](Index i, auto count) INLINED {
      const Point point = gate_factor(a, load(gate + i, count));
      const Point factor = up ? up_factor(a, load(up + i, count)) : Point{splat(1), Floats{}};
      const Floats incoming = load(z + i, count);
      const Floats active = point.value * factor.value, d_active = scale * incoming;
      d_scale += incoming * active;
      store(z + i, scale * active, count);
      store(d_gate + i, d_active * factor.value * point.slope, count);
      if (up) store(d_up + i, d_active * point.value * factor.slope, count);
    });
    return sum(d_scale);
  });
}

void softmax(float* row, const float* next, Index n, float* sums) {
  constexpr int kStreams = 4;  // As in sum_of_squares.
  const Index length = n / (kStreams * kLanes) * kLanes;
  Floats peaks = splat(std::numeric_limits<float>::lowest()), totals{};
  for (Index i = 0; i < length; i += kLanes) {
    Floats most = splat(kMinusInfinity);
    UNROLLED for (int stream = 0; stream < kStreams; ++stream) {
      most = larger(load(row + stream * length + i), most);
    }
    peaks = larger(most, peaks);
  }
  each_vector(n - kStreams * length, [&, rest = row + kStreams * length](Index i, auto count) {
    peaks = larger(load(rest + i, count, kMinusInfinity), peaks);
  });
  float peak = peaks[0];
  for (int lane = 1; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  // Summed in two levels, so that a large vocabulary does not round the small terms away.
  constexpr Index kRun = 64 * kLanes;
  for (Index first = 0; first < n; first += kRun) {
    Floats run{};
    const float* coming = next + first;
    each_vector(std::min(kRun, n - first), [&run, peak, coming, part = row + first](Index i, auto count) {
      __builtin_prefetch(coming + i, 0, 2);
      const Floats x = exp_negative(load(part + i, count, kMinusInfinity) - peak);
      run += x;
      store(part + i, x, count);
    });
    totals += run;
  }
  const float total = sum(totals), scale = total == 0 ? 0 : 1 / total;
  each_vector(n, [=](Index i, auto count) { store(row + i, load(row + i, count) * scale, count); });
  sums[0] = peak;
  sums[1] = total;
}
