// The hash of megatron/core/_base/rng.py, bit for bit. Included through isa.h only.

typedef std::uint64_t Hashes __attribute__((vector_size(4 * kLanes)));  // Half as many lanes as Floats.
typedef std::int64_t Longs __attribute__((vector_size(4 * kLanes)));

// The bits of first[i] + second, for the first `count` lanes.
INLINE Longs hash(const Index* first, Index second, Index count) {
  Hashes x{};
  std::memcpy(&x, first, count * sizeof(Index));
  x += std::uint64_t(second);
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
  x = (x ^ x >> 27) * 0x94D049BB133111EBu;
  return (Longs)(x ^ x >> 31);
}

template <int... Lane>
INLINE Ints even_lanes(Ints a, Ints b, std::integer_sequence<int, Lane...>) {
  return SHUFFLE(a, b, 2 * Lane);
}

// Which of a vector's elements dropout removes.
INLINE Ints dropped(const Index* first, Index second, Index threshold, Index count = kLanes) {
  const Index low = std::min<Index>(count, kLanes / 2);
  return even_lanes((Ints)(hash(first, second, low) < threshold),
                    (Ints)(hash(first + low, second, count - low) < threshold), kEachLane);
}

void dropout(const Dropout& d, Index row, const char* x, char* y, Dtype dtype, Index n) {
  each_vector(n, [=](Index i, auto count) {
    const Ints gone = dropped(d.columns + i, d.rows[row], d.threshold, count);
    store(y, dtype, i, select(gone, Floats{}, load(x, dtype, i, count) / d.kept), count);
  });
}

void symmetric(Index row, const Index* columns, double* values, Index n) {
  for (Index i = 0; i < n; i += kLanes / 2) {
    const bool whole = n - i >= kLanes / 2;
    const Longs bits = (whole ? hash(columns + i, row, kLanes / 2) : hash(columns + i, row, n - i)) >> 11;
    for (Index lane = 0; lane < (whole ? kLanes / 2 : n - i); ++lane)
      values[i + lane] = (bits[lane] + 0.5) * 0x1p-52;
  }
}
