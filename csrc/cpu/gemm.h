// The matrix product of one tile. Included through isa.h only.
//
// B is packed into panels that stream from the L2 cache; a strip of A stays in L1; kStrip x kPanel sums stay
// in registers. Packing is also where rows are gathered and 16-bit numbers become floats.

constexpr int kPanel = kPanelVectors * kLanes;
static_assert(kTileRows % kStrip == 0 && kTileColumns % kPanel == 0 && kPanel <= 32 && kStrip <= 16);

INLINE void prefetch(const char* data, Index bytes) {
  for (Index offset = 0; offset < bytes; offset += 64) __builtin_prefetch(data + offset);
}

// [depth, n] into panels of [depth, Width], the last one filled up with zeros.
template <int Width>
NOINLINE void pack(const Matrix source, Index depth, Index n, float* panels, float* spare) {
  constexpr Index kAhead = 4;
  for (Index k = 0; k < depth; ++k) {
    if (k + kAhead < depth) prefetch(source.at(k + kAhead), n * source.item_size());
    const float* row = read(source.at(k), source.dtype, n, spare);
    float* target = panels + k * Width;
    Index column = 0;
    for (; column + Width <= n; column += Width, target += depth * Width) {
      if constexpr (Width % kLanes == 0) {
        for (int i = 0; i < Width; i += kLanes) store(target + i, load(row + column + i));
      } else {
        std::memcpy(target, row + column, Width * sizeof(float));
      }
    }
    if (column < n) {
      for (int i = 0; i < Width; ++i) target[i] = column + i < n ? row[column + i] : 0;
    }
  }
}

// [n, depth] into panels of [depth, kPanel]. The last row stands in for those past it.
NOINLINE void pack_transposed(const Matrix source, Index depth, Index n, float* panels, float* spare) {
  for (Index first = 0; first < (n + kPanel - 1) / kPanel * kPanel; first += kLanes) {
    const float* rows[kLanes];
    const char* next[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = read(source.at(std::min(first + i, n - 1)), source.dtype, depth, spare + i * kDepth);
      next[i] = source.at(std::min(first + kLanes + i, n - 1));
    }
    float* target = panels + first / kPanel * kPanel * depth + first % kPanel;
    Index k = 0;
    for (; k + kLanes <= depth; k += kLanes) {
      Floats block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        block[i] = load(rows[i] + k);
        __builtin_prefetch(next[i] + k * source.item_size());
      }
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(target + (k + i) * kPanel, block[i]);
    }
    for (; k < depth; ++k) {
      for (int i = 0; i < kLanes; ++i) target[k * kPanel + i] = rows[i][k];
    }
  }
}

// Walks over a rectangle that will be needed soon, a cache line a step. Taken between multiplications, the
// steps are free; in one burst they would stall as long as the loads that they are meant to speed up.
class Fetcher {
 public:
  Fetcher(const Matrix& matrix, Index rows, Index columns)
      : matrix_(matrix), rows_(rows), bytes_(columns * matrix.item_size()) {}

  INLINE void step() {
    if (next_ >= end_) {
      if (row_ >= rows_) return;
      next_ = matrix_.at(row_++);
      end_ = next_ + bytes_;
    }
    __builtin_prefetch(next_, 0, 2);
    next_ += 64;
  }

 private:
  Matrix matrix_;
  Index rows_, bytes_, row_ = 0;
  const char *next_ = nullptr, *end_ = nullptr;
};

// What one call of multiply_strip works on.
struct Strip {
  const float* a;  // Element (row, k) is at a[row * RowStep + k * DepthStep].
  const float* panels;
  Matrix c;
  Index rows, n, depth;
  bool accumulate;
};

template <int Rows, int RowStep>
INLINE void add_outer_product(Floats (&sums)[Rows][kPanelVectors], const float* a, const float* b) {
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVectors; ++v) sums[row][v] += a[row * RowStep] * load(b + v * kLanes);
  }
}

// Rows x kPanel elements of C.
template <int Rows, int RowStep, int DepthStep>
INLINE void multiply(const float* a, const float* b, Index depth, float* c, Index stride, bool accumulate,
                     Fetcher& near, Fetcher& far) {
  Floats sums[Rows][kPanelVectors] = {};
  for (; depth >= 8; depth -= 8) {
    near.step();
    far.step();
#pragma GCC unroll 8
    for (int k = 0; k < 8; ++k, a += DepthStep, b += kPanel) add_outer_product<Rows, RowStep>(sums, a, b);
  }
  for (; depth > 0; --depth, a += DepthStep, b += kPanel) add_outer_product<Rows, RowStep>(sums, a, b);
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVectors; ++v) {
      float* target = c + row * stride + v * kLanes;
      store(target, accumulate ? load(target) + sums[row][v] : sums[row][v]);
    }
  }
}

// One strip of C, with strip.rows <= Rows.
template <int Rows, int RowStep, int DepthStep>
NOINLINE void multiply_strip(const Strip& strip, Fetcher& near, Fetcher& far) {
  if constexpr (Rows > 1) {
    if (strip.rows < Rows) return multiply_strip<Rows - 1, RowStep, DepthStep>(strip, near, far);
  }
  const Index n = strip.n, stride = strip.c.stride;
  for (Index column = 0; column < n; column += kPanel) {
    float* c = strip.c.floats(0, column);
    for (int row = 0; row < Rows; ++row) prefetch(reinterpret_cast<char*>(c + row * stride), 4 * kPanel + 60);
    const bool whole = column + kPanel <= n;
    float edge[Rows * kPanel];
    multiply<Rows, RowStep, DepthStep>(strip.a, strip.panels + column * strip.depth, strip.depth,
                                       whole ? c : edge, whole ? stride : kPanel, whole && strip.accumulate,
                                       near, far);
    if (whole) continue;
    for (int row = 0; row < Rows; ++row, c += stride) {
      const float* sums = edge + row * kPanel;
      for (Index i = 0; i < n - column; ++i) c[i] = strip.accumulate ? c[i] + sums[i] : sums[i];
    }
  }
}

// k is cut into about equal blocks of at most kDepth.
inline Index block_depth(Index k) { return std::min(k, ceil_div(ceil_div(k, ceil_div(k, kDepth)), 16) * 16); }

// For the block of B that starts at `first`. Weights come from main memory, and each is used by few rows.
inline Fetcher fetch_b(const Product& p, Index first) {
  const Index depth = std::min(block_depth(p.k), p.k - first);
  return p.form == Form::nt ? Fetcher(p.b.from(0, first), p.n, depth) : Fetcher(p.b.from(first), depth, p.n);
}

void gemm(const Product& product, const Product& next, float* scratch) {
  const auto [form, a, b, c, m, n, k] = product;
  float* panels = scratch;
  float* strips = panels + kTileColumns * kDepth;
  float* spare = strips + kTileRows * kDepth;
  for (Index first = 0; first < k; first += block_depth(k)) {
    const Index depth = std::min(block_depth(k), k - first);
    if (form == Form::nt) {
      pack_transposed(b.from(0, first), depth, n, panels, spare);
    } else {
      pack<kPanel>(b.from(first), depth, n, panels, spare);
    }
    if (form == Form::tn) pack<kStrip>(a.from(first), depth, m, strips, spare);
    Fetcher far = first + depth < k ? fetch_b(product, first + depth) : fetch_b(next, 0);
    for (Index row = 0; row < m; row += kStrip) {
      const Index rows = std::min<Index>(kStrip, m - row),
                  rows_after = std::min<Index>(kStrip, m - row - rows);
      if (form == Form::tn) {
        Fetcher near(c.from(row + rows), rows_after, n);
        multiply_strip<kStrip, 1, kStrip>({strips + row * depth, panels, c.from(row), rows, n, depth, true},
                                          near, far);
      } else {
        constexpr int kRowStep = kDepth + 16;  // Not a power of two: the rows fall into different cache sets.
        for (Index i = 0; i < rows; ++i) convert(a.at(row + i, first), a.dtype, depth, strips + i * kRowStep);
        Fetcher near(a.from(row + rows, first), rows_after, depth);
        multiply_strip<kStrip, kRowStep, 1>({strips, panels, c.from(row), rows, n, depth, first > 0}, near,
                                            far);
      }
    }
  }
}
