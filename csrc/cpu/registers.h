// The innermost matrix product, whose sums stay in registers. Included through isa.h only.

constexpr int kPanel = kPanelVectors * kLanes;
static_assert(kTileRows % kStrip == 0 && kTileColumns % kPanel == 0 && kPanel <= kWidestPanel);

// A wish is the address of memory that will be needed soon. Spread between multiplications, prefetches are
// free; in one burst they would stall as long as the loads that they are meant to speed up.
using Wish = const char*;
constexpr Index kWishBytes = 256;
constexpr Index kWishInterval = kLanes < 16 ? 8 : 4;  // The fewest outer products between two wishes.
// Outer products in one turn of the innermost loop. With AVX2 each takes six cycles, and on Zen 3 the turn
// two more. The hardware does not prefetch B for a loop that long.
constexpr Index kTurn = kLanes == 8 ? 16 : kWishInterval;

// At most kStrip rows of C, in panels of at most kPanel columns, in whole vectors.
// Element (row, k) of A is a[row][k * a_step].
struct Block {
  const float* a[kStrip];
  Index a_step;
  const float* b;
  Index b_stride, to_next_panel;
  float* c;
  Index c_stride;
  Index depth;
  bool accumulate;
  const Wish* wishes = nullptr;  // Null if all operands are in the nearest cache.
  Index wish_count = 0;
};

// In an unrolled loop, compilers otherwise move the sums from register to register.
INLINE void add_product(Floats& sum, Floats x, Floats y) {
#ifdef __x86_64__
  if constexpr (kLanes > 4) {
    Floats copy = sum;  // An operand that is part of an array would keep all of that in memory.
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(copy) : "v"(x), "v"(y));
    sum = copy;
    return;
  }
#endif
  sum += x * y;
}

// body(0), body(1) and so on, written out. GCC declines to unroll a loop this long.
template <class Body, int... I>
INLINE void written_out(std::integer_sequence<int, I...>, const Body& body) {
  (body(I), ...);
}

template <int Rows, int Vectors, bool Prefetches>
NOINLINE void multiply_block(const Block& block, Index panels) {
  const float* a[Rows];
  UNROLLED for (int row = 0; row < Rows; ++row) a[row] = block.a[row];
  const Index a_step = block.a_step, b_stride = block.b_stride;
  const Index turns = block.depth / kTurn, end_of_turns = turns * kTurn * a_step, end = block.depth * a_step;
  const Wish* wishes = block.wishes;
  constexpr unsigned kWhole = 1 << 16;  // One wish, in the units of `pace` and `due`.
  const unsigned chances = std::max<Index>(panels * turns * (kTurn / kWishInterval), 1);
  const unsigned pace = std::min<unsigned>(block.wish_count, chances) * kWhole / chances;
  unsigned due = 0;
  for (Index panel = 0; panel < panels; ++panel) {
    Floats sums[Rows][Vectors];
    UNROLLED for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = Floats{};
    const float* b = block.b + panel * block.to_next_panel;
    Index at = 0;
    const auto add_outer_product = [&]() INLINED {
      Floats right[Vectors];
      UNROLLED for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
      UNROLLED for (int row = 0; row < Rows; ++row) {
        const Floats left = splat(a[row][at]);
        UNROLLED for (int v = 0; v < Vectors; ++v) add_product(sums[row][v], left, right[v]);
      }
      at += a_step, b += b_stride;
      asm volatile("" : "+r"(at), "+r"(b));  // Or each unrolled copy gets counters of its own, which spill.
    };
    while (at != end_of_turns) {
      written_out(std::make_integer_sequence<int, kTurn>(), [&](int i) INLINED {
        if (Prefetches && i % kWishInterval == 0) {
          if (due % kWhole < pace) {
            const Wish wish = wishes[due / kWhole];
            UNROLLED for (int line = 0; line < kWishBytes; line += 64) __builtin_prefetch(wish + line, 0, 2);
          }
          due += pace;
        }
        if (Prefetches && kLanes == 8) __builtin_prefetch(b + 8 * b_stride);
        add_outer_product();
      });
    }
    while (at != end) add_outer_product();
    float* c = block.c + panel * kPanel;
    const Index c_stride = block.c_stride;
    const bool accumulate = block.accumulate;
    UNROLLED for (int row = 0; row < Rows; ++row, c += c_stride) {
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        store(c + v * kLanes, accumulate ? load(c + v * kLanes) + sums[row][v] : sums[row][v]);
      }
    }
  }
}

template <int Rows = kStrip, int Vectors = kPanelVectors>
INLINE void multiply(const Block& block, Index rows, Index vectors, Index panels) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply<Rows - 1, Vectors>(block, rows, vectors, panels);
  }
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return multiply<Rows, Vectors - 1>(block, rows, vectors, panels);
  }
  if constexpr (Vectors == kPanelVectors) {
    if (block.wishes) return multiply_block<Rows, Vectors, true>(block, panels);
  }
  multiply_block<Rows, Vectors, false>(block, panels);
}

// Columns that are left after the whole panels.
NOINLINE void multiply_edge(const Block& block, Index rows, Index panels, Index columns) {
  float edge[kStrip * kPanel];
  Block aside = block;
  aside.b += panels * block.to_next_panel;
  if (columns % kLanes == 0) {
    aside.c += panels * kPanel;
    return multiply(aside, rows, columns / kLanes, 1);
  }
  aside.c = edge, aside.c_stride = kPanel, aside.accumulate = false;
  multiply(aside, rows, ceil_div(columns, kLanes), 1);
  for (Index row = 0; row < rows; ++row) {
    float *c = block.c + row * block.c_stride + panels * kPanel, *sums = edge + row * kPanel;
    each_vector(columns, [&](Index i, auto count) {
      store(c + i, block.accumulate ? load(c + i, count) + load(sums + i) : load(sums + i), count);
    });
  }
}

INLINE void multiply_strip(const Block& block, Index rows, Index columns) {
  const Index panels = columns / kPanel;
  if (panels) multiply(block, rows, kPanelVectors, panels);
  if (columns % kPanel) multiply_edge(block, rows, panels, columns % kPanel);
}

// The rows of the next strip. The last two share theirs, as a few sums would have to wait for each other.
INLINE Index strip_rows(Index left) {
  if (left <= kStrip) return left;
  return left < 2 * kStrip ? (left + 1) / 2 : kStrip;
}
