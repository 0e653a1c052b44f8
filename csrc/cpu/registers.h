// The innermost matrix product, whose sums stay in registers. Included through isa.h only.

constexpr int kPanel = kPanelVectors * kLanes;
static_assert(kTileRows % kStrip == 0 && kTileColumns % kPanel == 0 && kPanel <= kWidestPanel);

// A wish is the address of memory that will be needed soon. Spread between multiplications, prefetches are
// free; in one burst they would stall as long as the loads that they are meant to speed up.
using Wish = const char*;
constexpr Index kWishBytes = kLanes < 16 ? 128 : 256;
constexpr Index kWishInterval = 4;  // The fewest outer products between two wishes.

// At most kStrip x kPanel elements of C, in whole vectors. Element (row, k) of A is a[row][k * a_step].
struct Block {
  const float* a[kStrip];
  Index a_step;
  const float* b;
  Index b_stride;
  float* c;
  Index c_stride;
  Index depth;
  bool accumulate;
  const Wish* wishes = nullptr;
  Index wish_count = 0;  // At most depth / kWishInterval.
};

// In an unrolled loop, compilers otherwise move the sums from register to register.
INLINE void add_product(Floats& sum, Floats x, Floats y) {
#ifdef __x86_64__
  if constexpr (kLanes > 4) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
    return;
  }
#endif
  sum += x * y;
}

template <int Rows, int Vectors>
NOINLINE void multiply_block(const Block& block) {
  Floats sums[Rows][Vectors] = {};
  const float *a[Rows], *b = block.b;
  UNROLLED for (int row = 0; row < Rows; ++row) a[row] = block.a[row];
  const Index a_step = block.a_step, b_stride = block.b_stride;
  Index at = 0;
  const auto add_outer_product = [&]() __attribute__((always_inline)) {
    Floats right[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
    UNROLLED for (int row = 0; row < Rows; ++row) {
      const Floats left = splat(a[row][at]);
      UNROLLED for (int v = 0; v < Vectors; ++v) add_product(sums[row][v], left, right[v]);
    }
    at += a_step, b += b_stride;
    asm volatile("" : "+r"(at), "+r"(b));  // Or each unrolled copy gets counters of its own, which spill.
  };
  const Wish* wishes = block.wishes;
  const unsigned intervals = block.depth / kWishInterval;
  const unsigned pace = block.wish_count ? unsigned(block.wish_count) * 256 / intervals : 0;  // In 256ths.
  unsigned due = 0;
  const Index end_of_intervals = intervals * kWishInterval * a_step, end = block.depth * a_step;
  while (at != end_of_intervals) {
    if (due % 256 < pace) {
      UNROLLED for (int i = 0; i < kWishBytes; i += 64) __builtin_prefetch(wishes[due / 256] + i, 0, 2);
    }
    UNROLLED for (int i = 0; i < kWishInterval; ++i) add_outer_product();
    due += pace;
  }
  while (at != end) add_outer_product();
  float* c = block.c;
  const Index c_stride = block.c_stride;
  const bool accumulate = block.accumulate;
  UNROLLED for (int row = 0; row < Rows; ++row, c += c_stride) {
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      store(c + v * kLanes, accumulate ? load(c + v * kLanes) + sums[row][v] : sums[row][v]);
    }
  }
}

template <int Rows = kStrip, int Vectors = kPanelVectors>
INLINE void multiply(const Block& block, Index rows, Index vectors) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply<Rows - 1, Vectors>(block, rows, vectors);
  }
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return multiply<Rows, Vectors - 1>(block, rows, vectors);
  }
  multiply_block<Rows, Vectors>(block);
}
