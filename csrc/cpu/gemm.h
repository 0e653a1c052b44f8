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
      std::memcpy(target, row + column, Width * sizeof(float));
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

// Rows x kPanel elements of C. Element (row, k) of the strip is at a[row * RowStep + k * DepthStep].
template <int Rows, int RowStep, int DepthStep>
INLINE void multiply(const float* a, const float* b, Index depth, float* c, Index stride, bool accumulate) {
  Floats sums[Rows][kPanelVectors] = {};
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k, a += DepthStep, b += kPanel) {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < kPanelVectors; ++v) sums[row][v] += a[row * RowStep] * load(b + v * kLanes);
    }
  }
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVectors; ++v) {
      float* target = c + row * stride + v * kLanes;
      store(target, accumulate ? load(target) + sums[row][v] : sums[row][v]);
    }
  }
}

// One strip of C, `rows` x n, with rows <= Rows.
template <int Rows, int RowStep, int DepthStep>
NOINLINE void multiply_strip(const float* a, const float* b, Index rows, Index n, Index depth, float* c,
                             Index stride, bool accumulate) {
  if constexpr (Rows > 1) {
    if (rows < Rows)
      return multiply_strip<Rows - 1, RowStep, DepthStep>(a, b, rows, n, depth, c, stride, accumulate);
  }
  for (Index column = 0; column < n; column += kPanel, b += kPanel * depth, c += kPanel) {
    for (int row = 0; row < Rows; ++row) prefetch(reinterpret_cast<char*>(c + row * stride), 4 * kPanel + 60);
    const bool whole = column + kPanel <= n;
    float edge[Rows][kPanel];
    multiply<Rows, RowStep, DepthStep>(a, b, depth, whole ? c : edge[0], whole ? stride : kPanel,
                                       whole && accumulate);
    if (whole) continue;
    for (int row = 0; row < Rows; ++row) {
      float* target = c + row * stride;
      for (Index i = 0; i < n - column; ++i) target[i] = accumulate ? target[i] + edge[row][i] : edge[row][i];
    }
  }
}

void gemm(const Product& product, float* scratch) {
  const auto [form, a, b, c, m, n, k] = product;
  float* panels = scratch;
  float* strips = panels + kTileColumns * kDepth;
  float* spare = strips + kTileRows * kDepth;
  const Index blocks = (k + kDepth - 1) / kDepth, step = ((k + blocks - 1) / blocks + 15) / 16 * 16;
  for (Index first = 0; first < k; first += step) {
    const Index depth = std::min(step, k - first);
    if (form == Form::nt) {
      pack_transposed(b.from(0, first), depth, n, panels, spare);
    } else {
      pack<kPanel>(b.from(first), depth, n, panels, spare);
    }
    if (form == Form::tn) pack<kStrip>(a.from(first), depth, m, strips, spare);
    for (Index row = 0; row < m; row += kStrip) {
      const Index rows = std::min<Index>(kStrip, m - row);
      if (form == Form::tn) {
        multiply_strip<kStrip, 1, kStrip>(strips + row * depth, panels, rows, n, depth, c.floats(row),
                                          c.stride, true);
        continue;
      }
      constexpr int kRowStep = kDepth + 16;  // Not a power of two: the rows fall into different cache sets.
      for (Index i = 0; i < rows; ++i) {
        convert(a.at(row + i, first), a.dtype, depth, strips + i * kRowStep);
        if (row + kStrip + i < m) prefetch(a.at(row + kStrip + i, first), depth * a.item_size());
      }
      multiply_strip<kStrip, kRowStep, 1>(strips, panels, rows, n, depth, c.floats(row), c.stride, first > 0);
    }
  }
}
