// Vectors of kLanes floats, in the compiler's vector extensions. Included through isa.h only.

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes)));

#define UNROLLED _Pragma("GCC unroll 16")
#define NOINLINE __attribute__((noinline))
#define INLINED __attribute__((always_inline))  // For a lambda.
#define INLINE inline INLINED

constexpr float kLog2OfE = 1.44269504f;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats select(Ints mask, Floats yes, Floats no) { return mask ? yes : no; }
INLINE Floats larger(Floats x, Floats y) { return x > y ? x : y; }  // y if either is NaN.
INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffffu); }

// Inside a function with the pack `Lane`: lane i of the result is that lane of a followed by b.
#ifdef __clang__
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, (lanes)...)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, Ints{(lanes)...})
#endif
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

template <int... Lane>
INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}

template <int Size, int... Lane>
INLINE Floats swap_lanes(Floats x, std::integer_sequence<int, Lane...>) {
  return SHUFFLE(x, x, Lane ^ Size);
}

template <int Size = kLanes / 2>
INLINE float sum(Floats x) {
  x += swap_lanes<Size>(x, kEachLane);
  if constexpr (Size > 1) return sum<Size / 2>(x);
  return x[0];
}

INLINE bool any(Ints mask) { return sum(select(mask, splat(1), Floats{})) > 0; }

// The first `count` lanes; the others are `rest`.
INLINE Floats load(const float* source, Index count = kLanes, float rest = 0) {
  Floats x = splat(rest);
  std::memcpy(&x, source, count * sizeof(float));
  return x;
}

INLINE void store(float* target, Floats x, Index count = kLanes) {
  std::memcpy(target, &x, count * sizeof(float));
}

// body(first, count) over 0..n. `count` is a compile-time constant in all calls but the last.
template <class Body>
INLINE void each_vector(Index n, Body body) {
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, std::integral_constant<Index, kLanes>());
  if (i < n) body(i, n - i);
}

INLINE Floats from_float16(Words bits) {
  const Words shifted = (bits & 0x7fffu) << 13, exponent = bits & 0x7c00u;
  const Floats normal = (Floats)(shifted + (112u << 23));
  const Floats subnormal = (Floats)(shifted + (113u << 23)) - 0x1p-14f;
  const Floats non_finite = (Floats)(shifted | 0x7f800000u);
  const Floats x = select(exponent == 0u, subnormal, select(exponent == 0x7c00u, non_finite, normal));
  return (Floats)((Words)x | (bits & 0x8000u) << 16);
}

// Both narrowing conversions round to nearest, ties to even.
INLINE Words to_float16(Floats x) {
  const Floats size = magnitude(x);
  const Words bits = (Words)size;
  Words half = (bits - (112u << 23) + 0xfffu + (bits >> 13 & 1u)) >> 13;
  half = size < 0x1p-14f ? (Words)(size + 0.5f) - (126u << 23) : half;  // The sum's last bit is worth 2^-24.
  half = size >= 65536.f ? Words{} + 0x7c00u : half;
  half = x != x ? Words{} + 0x7e00u : half;
  return half | ((Words)x >> 16 & 0x8000u);
}

INLINE Words to_bfloat16(Floats x) {
  const Words bits = (Words)x;
  return x != x ? Words{} + 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

// With AVX2 these are single instructions, which compilers do not find. Every such CPU has F16C.
INLINE Floats widen(Halves halves, Dtype dtype) {
#ifdef __x86_64__
  if constexpr (kLanes == 8) {
    Words wide;
    if (dtype == Dtype::bfloat16) {
      asm("vpmovzxwd %1, %0" : "=x"(wide) : "x"(halves));
      return (Floats)(wide << 16);
    }
    asm("vcvtph2ps %1, %0" : "=x"(wide) : "x"(halves));
    return (Floats)wide;
  }
#endif
  const Words bits = __builtin_convertvector(halves, Words);
  return dtype == Dtype::bfloat16 ? (Floats)(bits << 16) : from_float16(bits);
}

INLINE Halves narrow(Floats x, Dtype dtype) {
#ifdef __x86_64__
  if constexpr (kLanes == 8) {
    if (dtype == Dtype::float16) {
      Halves halves;
      asm("vcvtps2ph $0, %1, %0" : "=x"(halves) : "x"(x));
      return halves;
    }
  }
#endif
  return __builtin_convertvector(dtype == Dtype::bfloat16 ? to_bfloat16(x) : to_float16(x), Halves);
}

// Elements first..first+count of an array of any dtype.
INLINE Floats load(const char* array, Dtype dtype, Index first, Index count) {
  if (dtype == Dtype::float32) return load(reinterpret_cast<const float*>(array) + first, count);
  Halves halves{};
  std::memcpy(&halves, array + 2 * first, 2 * count);
  return widen(halves, dtype);
}

INLINE void store(char* array, Dtype dtype, Index first, Floats x, Index count) {
  if (dtype == Dtype::float32) return store(reinterpret_cast<float*>(array) + first, x, count);
  const Halves halves = narrow(x, dtype);
  std::memcpy(array + 2 * first, &halves, 2 * count);
}

// e^x for x <= 0, within two units in the last place. NaN stays NaN. Results below 4e-31 become zero, which
// keeps subnormal numbers, slow on some CPUs, out of the products that follow.
INLINE Floats exp_negative(Floats x) {
  constexpr float kRound = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  const Floats rounded = x * kLog2OfE + kRound, power = rounded - kRound;
  const Floats r = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2 in two parts
  // A minimax fit with a relative error of 3e-9. Its terms go in pairs, which shortens the longest chain.
  const Floats square = r * r, low = 0.49999994f + 0.166665211f * r, high = 0.041668389f + 0.0083687352f * r;
  const Floats series = 1.f + (r + square * (low + square * (high + 0.00138145592f * square)));
  return select(x < -70.f, Floats{}, series * (Floats)(((Words)rounded + 127u) << 23));
}

// The same for 2^x, which takes fewer steps. It is for callers that multiply x by something anyway.
INLINE Floats exp2_negative(Floats x) {
  constexpr float kRound = 0x1.8p23f + 127;  // The low bits of the sum are then the result's exponent.
  const Floats rounded = x + kRound, r = x - (rounded - kRound), square = r * r;
  const Floats low = 0.693147182f + 0.240226477f * r, middle = 0.0555033237f + 0.00961843692f * r;
  const Floats series = 1.f + r * (low + square * (middle + square * (0.0013398875f + 0.00015353362f * r)));
  return select(x < -101.f, Floats{}, series * (Floats)((Words)rounded << 23));
}

// One round of a transposition: swaps the off-diagonal Size x Size blocks of two rows that are Size apart.
template <int Size, int... Lane>
INLINE void swap_blocks(Floats& a, Floats& b, std::integer_sequence<int, Lane...>) {
  const Floats upper = SHUFFLE(a, b, Lane & Size ? kLanes + Lane - Size : Lane);
  b = SHUFFLE(a, b, Lane & Size ? kLanes + Lane : Lane + Size);
  a = upper;
}

template <int Size = kLanes / 2>
INLINE void transpose(Floats (&rows)[kLanes]) {
  UNROLLED for (int row = 0; row < kLanes; ++row) {
    if (!(row & Size)) swap_blocks<Size>(rows[row], rows[row | Size], kEachLane);
  }
  if constexpr (Size > 1) transpose<Size / 2>(rows);
}
