// Norm, rotation, top-k and the optimizer's passes; kernels.h says what each does. Included through isa.h
// only.

float rms_norm(const char* x, const float* gain, float eps, char* y, Dtype dtype, Index n) {
  const float scale = 1 / __builtin_sqrtf(dot(x, x, dtype, n) / n + eps);
  each_vector(n, [=](Index i, auto count) {
    store(y, dtype, i, load(x, dtype, i, count) * scale * load(gain + i, count), count);
  });
  return scale;
}

void rms_norm_backward(const char* x, const float* gain, float scale, const char* d_y, const char* passing,
                       char* d_x, float* d_gain, Dtype dtype, Index n) {
  Floats along{};
  each_vector(n, [&](Index i, auto count) {
    const Floats term = load(x, dtype, i, count) * scale * load(d_y, dtype, i, count);
    along += term * load(gain + i, count);
    store(d_gain + i, load(d_gain + i, count) + term, count);
  });
  const float share = sum(along) / n * scale;
  each_vector(n, [=](Index i, auto count) {
    const Floats d_normed = load(d_y, dtype, i, count) * load(gain + i, count);
    const Floats own = (d_normed - load(x, dtype, i, count) * share) * scale;
    store(d_x, dtype, i, passing ? own + load(passing, dtype, i, count) : own, count);
  });
}

void add_pair(const char* a, const char* b, char* total, Dtype dtype, Index n) {
  each_vector(n, [=](Index i, auto count) {
    store(total, dtype, i, load(a, dtype, i, count) + load(b, dtype, i, count), count);
  });
}

template <int... Lane>
INLINE Floats each_twice(Floats x, std::integer_sequence<int, Lane...>) {
  return SHUFFLE(x, x, Lane / 2);
}

void rotate(const Rotation& r, const float* cos, const float* sin, Matrix x, Matrix y, Index rows, Index n) {
  const Index pairs = r.pairs, size = x.item_size();
  const Floats signs = select((lane_numbers(kEachLane) & 1) == 0, splat(-1), splat(1));
  const Dtype dtype = x.dtype;
  for (Index row = 0; row < rows; ++row) {
    const char* source = x.at(row);
    char* target = y.at(row);
    if (r.interleaved) {
      each_vector(2 * pairs, [=](Index i, auto count) {
        const Floats own = load(source, dtype, i, count), other = signs * swap_lanes<1>(own, kEachLane);
        const Floats c = load(cos + i / 2, count / 2), s = load(sin + i / 2, count / 2);
        store(target, dtype, i, own * each_twice(c, kEachLane) + other * each_twice(s, kEachLane), count);
      });
    } else {
      each_vector(pairs, [=](Index i, auto count) {
        const Floats first = load(source, dtype, i, count), second = load(source, dtype, pairs + i, count);
        const Floats c = load(cos + i, count), s = load(sin + i, count);
        store(target, dtype, i, first * c - second * s, count);
        store(target, dtype, pairs + i, second * c + first * s, count);
      });
    }
    if (n > 2 * pairs)
      std::memcpy(target + 2 * pairs * size, source + 2 * pairs * size, (n - 2 * pairs) * size);
  }
}

// Each lane keeps the sorted list of one row, with one entry more than is wanted, to see a tie at the edge.
bool top_k(Matrix scores, Index rows, Index n, Index k, Index* best) {
  Ints doubtful{};
  for (Index first = 0; first < rows; first += kLanes) {
    Floats values[kMostChoices + 1];
    Ints places[kMostChoices + 1];
    for (Index j = 0; j <= k; ++j) values[j] = splat(kMinusInfinity), places[j] = Ints{};
    each_vector(n, [&](Index column, auto count) {
      Floats block[kLanes];
      for (int i = 0; i < kLanes; ++i)
        block[i] = load(scores.floats(std::min(first + i, rows - 1), column), count);
      transpose(block);
      for (Index i = 0; i < count; ++i) {
        Floats value = block[i];
        Ints place = Ints{} + int(column + i);
        doubtful |= value != value;
        for (Index j = 0; j <= k; ++j) {
          const Floats held = values[j];
          const Ints held_place = places[j], wins = value > held;
          values[j] = wins ? value : held, places[j] = wins ? place : held_place;
          value = wins ? held : value, place = wins ? held_place : place;
        }
      }
    });
    for (Index j = 0; j < k; ++j) {
      doubtful |= values[j] == values[j + 1];
      for (Index i = 0; i < std::min<Index>(kLanes, rows - first); ++i)
        best[(first + i) * k + j] = places[j][i];
    }
  }
  return !any(doubtful);
}

// One core reads main memory faster from several places at once, which the hardware prefetches separately.
float sum_of_squares(const char* x, Dtype dtype, Index n) {
  constexpr int kStreams = 8, kRun = 64 * kLanes;
  const Index length = n / (kStreams * kLanes) * kLanes;
  Floats total{};
  for (Index first = 0; first < length; first += kRun) {  // In two levels, to keep the small terms.
    Floats runs[kStreams] = {};
    for (Index i = first; i < std::min(first + kRun, length); i += kLanes) {
      UNROLLED for (int stream = 0; stream < kStreams; ++stream) {
        const Floats term = load(x, dtype, stream * length + i, kLanes);
        runs[stream] += term * term;
      }
    }
    UNROLLED for (const Floats& run : runs) total += run;
  }
  const char* rest = x + kStreams * length * item_size(dtype);
  return sum(total) + dot(rest, rest, dtype, n - kStreams * length);
}

void adamw(const Adam& settings, float* weight, float* grad, float* mean, float* square, Index n) {
  const auto update = [=, s = settings](Index i, auto count) {
    for (const float* each : {weight, grad, mean, square}) __builtin_prefetch(each + i + 128, 0, 2);
    const Floats g = load(grad + i, count) * s.grad_factor, earlier = load(mean + i, count);
    const Floats m = earlier + s.mean_rate * (g - earlier);
    const Floats v = s.beta2 * load(square + i, count) + s.square_rate * g * g;
    Floats root;
    for (int lane = 0; lane < kLanes; ++lane) root[lane] = __builtin_sqrtf(v[lane]);
    store(weight + i, load(weight + i, count) * s.decay - s.step_size * m / (root * s.root_factor + s.eps),
          count);
    // The moments of an idle expert decay towards subnormal numbers, which are slow on some CPUs.
    store(mean + i, select(magnitude(m) < 1e-30f, Floats{}, m), count);
    store(square + i, select(v < 1e-37f, Floats{}, v), count);
    store(grad + i, s.clears_grad ? Floats{} : g, count);
  };
  const Index half = n / (2 * kLanes) * kLanes;  // Two streams each, for the same reason.
  each_vector(half, [=](Index i, auto count) { update(i, count), update(half + i, count); });
  each_vector(n - 2 * half, [=](Index i, auto count) { update(2 * half + i, count); });
}
