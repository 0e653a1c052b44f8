// The matrix product of one tile, by instructions that multiply pairs of bf16 numbers and add in fp32.
//
// Two files include this in an unnamed namespace: pairs_x86.cpp with the real instructions, and
// pairs_emulated.cpp with stand-ins that run anywhere. They supply `add_pairs` and `Tiles`, and nothing else.
//
// A pair is a 32-bit word with two neighbours along k, the earlier in its low half. Both operands are packed
// into squares of 16 x 16 pairs: A as [row][pair] and B as [pair][column]. Whatever lies outside the matrix
// is zero. An operand that is stored in fp32 is rounded to bf16 on the way.

constexpr Index kSquareDepth = 2 * kLanes;
constexpr Index kSquare = kLanes * kLanes;   // In words.
constexpr Index kSteps = 8;                  // Squares along k that are packed at once,
constexpr Index kRibbon = kSteps * kSquare;  // which lie in a row: a ribbon of 16 rows of A or columns of B.
constexpr Index kSide = 2 * kLanes;          // Of the block of C that two ribbons of each operand give.
static_assert(kLanes == 16 && kTileColumns % kSide == 0);
static_assert((kSide + kTileColumns) / kLanes * kRibbon <= kGemmScratch);

// 16 numbers from `first` on, as bf16 in the low halves. Those from `end` on are zero.
INLINE Words halves(const char* row, Dtype dtype, Index first, Index end) {
  if (first >= end) return Words{};
  const Floats x =
      end - first >= kLanes ? load(row, dtype, first, kLanes) : load(row, dtype, first, end - first);
  return dtype == Dtype::bfloat16 ? (Words)x >> 16 : to_bfloat16(x);
}

template <int... Lane>
INLINE Floats pair_neighbours(Words low, Words high, std::integer_sequence<int, Lane...>) {
  return (Floats)(SHUFFLE(low, high, 2 * Lane) | SHUFFLE(low, high, 2 * Lane + 1) << 16);
}

// 16 pairs of a row that runs along k.
INLINE Floats pairs_along(const char* row, Dtype dtype, Index k, Index depth) {
  if (dtype == Dtype::bfloat16 && k + kSquareDepth <= depth) {
    Floats pairs;
    std::memcpy(&pairs, row + 2 * k, sizeof pairs);
    return pairs;
  }
  return pair_neighbours(halves(row, dtype, k, depth), halves(row, dtype, k + kLanes, depth), kEachLane);
}

// The pairs that rows k and k + 1 make in 16 columns.
INLINE Floats pairs_across(const Matrix& source, Index k, Index depth, Index column, Index columns) {
  const Words earlier = k < depth ? halves(source.at(k), source.dtype, column, columns) : Words{};
  const Words later = k + 1 < depth ? halves(source.at(k + 1), source.dtype, column, columns) : Words{};
  return (Floats)(earlier | later << 16);
}

// Part of an operand. Its lines are the rows of A or the columns of B.
struct Operand {
  Matrix matrix;
  bool runs_along_k;  // It is stored as [lines, depth]; otherwise as [depth, lines].
  Index lines, depth;
};

// Into an even number of ribbons.
NOINLINE void pack(const Operand source, bool is_a, float* ribbons) {
  const Matrix& matrix = source.matrix;
  for (Index line = 0; line < ceil_div(source.lines, kSide) * kSide; line += kLanes, ribbons += kRibbon) {
    for (Index k = 0; k < source.depth; k += kSquareDepth) {
      Floats square[kLanes];
      for (Index i = 0; i < kLanes; ++i) {
        if (!source.runs_along_k) {
          square[i] = pairs_across(matrix, k + 2 * i, source.depth, line, source.lines);
        } else if (line + i < source.lines) {
          square[i] = pairs_along(matrix.at(line + i), matrix.dtype, k, source.depth);
        } else {
          square[i] = Floats{};
        }
      }
      if (source.runs_along_k != is_a) transpose(square);
      std::memcpy(ribbons + k / kSquareDepth * kSquare, square, sizeof square);
    }
  }
}

// Both ways of multiplying take two ribbons of A and two of B, and write `rows` or more rows of the sums.
using Sums = float[kSide][kSide];

// AVX-512 BF16: 8 rows at a time, in 16 registers.
struct ByVectors {
  NOINLINE void multiply(const float* a, const float* b, Index rows, Index depth, Sums& sums) {
    constexpr int kRows = 8;
    for (Index first = 0; first < rows; first += kRows) {
      const float* strip = a + first / kLanes * kRibbon + first % kLanes * kLanes;
      Floats totals[kRows][2] = {};
      for (std::size_t pair = 0, pairs = ceil_div(depth, 2); pair < pairs; ++pair) {
        const float* column = strip + pair / kLanes * kSquare + pair % kLanes;
        const Floats right[2] = {load(b + pair * kLanes), load(b + kRibbon + pair * kLanes)};
        UNROLLED for (int row = 0; row < kRows; ++row) {
          std::uint32_t left;
          std::memcpy(&left, column + row * kLanes, sizeof left);
          UNROLLED for (int v = 0; v < 2; ++v) add_pairs(totals[row][v], Words{} + left, (Words)right[v]);
        }
      }
      UNROLLED for (int row = 0; row < kRows; ++row) {
        UNROLLED for (int v = 0; v < 2; ++v) store(sums[first + row] + v * kLanes, totals[row][v]);
      }
    }
  }
};

// AMX: tile registers 0 to 3 hold the sums, 4 and 5 squares of A, and 6 and 7 squares of B.
struct ByTiles {
  NOINLINE void multiply(const float* a, const float* b, Index, Index depth, Sums& sums) {
    constexpr Index kRowBytes = kLanes * sizeof(float);
    tiles.zero<0>(), tiles.zero<1>(), tiles.zero<2>(), tiles.zero<3>();
    for (Index k = 0; k < depth; k += kSquareDepth, a += kSquare, b += kSquare) {
      tiles.load<4>(a, kRowBytes);
      tiles.load<6>(b, kRowBytes);
      tiles.add_product<0, 4, 6>();
      tiles.load<7>(b + kRibbon, kRowBytes);
      tiles.add_product<1, 4, 7>();
      tiles.load<5>(a + kRibbon, kRowBytes);
      tiles.add_product<2, 5, 6>();
      tiles.add_product<3, 5, 7>();
    }
    tiles.store<0>(&sums[0][0], sizeof sums[0]);
    tiles.store<1>(&sums[0][kLanes], sizeof sums[0]);
    tiles.store<2>(&sums[kLanes][0], sizeof sums[0]);
    tiles.store<3>(&sums[kLanes][kLanes], sizeof sums[0]);
  }

  Tiles tiles;  // Each has 16 rows of 64 bytes while this lives.
};

NOINLINE void write_sums(const Sums& sums, const Matrix c, Index rows, Index columns, bool accumulate) {
  for (Index row = 0; row < rows; ++row) {
    each_vector(columns, [=, source = sums[row], target = c.floats(row)](Index i, auto count) {
      const Floats sum = load(source + i);
      store(target + i, accumulate ? load(target + i, count) + sum : sum, count);
    });
  }
}

template <class Unit>
void paired_gemm(const Product& p, const Product&, const Epilogue* epilogue, float* scratch) {
  float *a = scratch, *b = scratch + 2 * kRibbon;
  const bool a_runs_along_k = p.form != Form::tn, b_runs_along_k = p.form == Form::nt;
  Unit unit;
  for (Index k = 0; k < p.k; k += kSteps * kSquareDepth) {
    const Index depth = std::min(kSteps * kSquareDepth, p.k - k);
    pack({b_runs_along_k ? p.b.from(0, k) : p.b.from(k), b_runs_along_k, p.n, depth}, false, b);
    for (Index row = 0; row < p.m; row += kSide) {
      const Index rows = std::min(kSide, p.m - row);
      pack({a_runs_along_k ? p.a.from(row, k) : p.a.from(k, row), a_runs_along_k, rows, depth}, true, a);
      for (Index column = 0; column < p.n; column += kSide) {
        alignas(64) Sums sums;
        unit.multiply(a, b + column / kLanes * kRibbon, rows, depth, sums);
        write_sums(sums, p.c.from(row, column), rows, std::min(kSide, p.n - column), p.accumulate || k > 0);
      }
      if (epilogue && k + depth == p.k) epilogue->finish(row, row + rows);
    }
  }
}
