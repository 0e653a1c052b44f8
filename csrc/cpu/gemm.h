// The matrix product of one tile. Included through isa.h only.
//
// B is packed into panels that stream from the L2 cache, past a strip of A's rows. Packing is also where rows
// are gathered and 16-bit numbers become floats.

// A transposed A is packed in bands, each a whole number of both strips and vectors.
constexpr int kBand = std::lcm(kStrip, kLanes);
static_assert(kTileRows % kBand == 0);

INLINE void prefetch(const char* data, Index bytes) {
  for (Index offset = 0; offset < bytes; offset += 64) __builtin_prefetch(data + offset);
}

// From one panel to the next. The extra cache line spreads the panels over the cache's sets.
INLINE Index panel_floats(Index width, Index depth) { return width * depth + 16; }

// [depth, n] into panels of [depth, Width], with zeros up to a whole vector.
template <int Width>
NOINLINE void pack(const Matrix source, Index depth, Index n, float* panels, float* spare) {
  constexpr Index kAhead = 4;
  for (Index k = 0; k < depth; ++k) {
    if (k + kAhead < depth) prefetch(source.at(k + kAhead), n * source.item_size());
    const float* row = read(source.at(k), source.dtype, n, spare);
    float* target = panels + k * Width;
    Index column = 0;
    for (; column + Width <= n; column += Width, target += panel_floats(Width, depth)) {
      UNROLLED for (int i = 0; i < Width; i += kLanes) store(target + i, load(row + column + i));
    }
    each_vector(n - column, [=](Index i, auto count) { store(target + i, load(row + column + i, count)); });
  }
}

// [n, depth] into panels of [depth, Width]. The last row stands in for those past it, up to a whole vector.
template <int Width>
NOINLINE void pack_transposed(const Matrix source, Index depth, Index n, float* panels, float* spare) {
  for (Index first = 0; first < n; first += kLanes) {
    const float* rows[kLanes];
    const char* next[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = read(source.at(std::min(first + i, n - 1)), source.dtype, depth, spare + i * depth);
      next[i] = source.at(std::min(first + kLanes + i, n - 1));
    }
    float* target = panels + first / Width * panel_floats(Width, depth) + first % Width;
    Index k = 0;
    for (; k + kLanes <= depth; k += kLanes) {
      Floats block[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) {
        block[i] = load(rows[i] + k);
        __builtin_prefetch(next[i] + k * source.item_size());
      }
      transpose(block);
      UNROLLED for (int i = 0; i < kLanes; ++i) store(target + (k + i) * Width, block[i]);
    }
    for (; k < depth; ++k) {
      for (int i = 0; i < kLanes; ++i) target[k * Width + i] = rows[i][k];
    }
  }
}

// One strip of C, from a block that is set up for the first panel.
template <class... Fetchers>
INLINE void multiply_strip(Block& block, Index rows, Index n, Fetchers&... fetchers) {
  for (; n > 0; n -= kPanel, block.c += kPanel, block.b += panel_floats(kPanel, block.depth)) {
    const Index columns = std::min<Index>(n, kPanel), vectors = ceil_div(columns, kLanes);
    if (columns % kLanes == 0) {
      multiply(block, rows, vectors, fetchers...);
      continue;
    }
    float edge[kStrip * kPanel];
    Block aside = block;
    aside.c = edge, aside.c_stride = kPanel, aside.accumulate = false;
    multiply(aside, rows, vectors, fetchers...);
    for (Index row = 0; row < rows; ++row) {
      float *c = block.c + row * block.c_stride, *sums = edge + row * kPanel;
      for (Index i = 0; i < columns; ++i) c[i] = block.accumulate ? c[i] + sums[i] : sums[i];
    }
  }
}

// k is cut into about equal blocks. Where A is packed too they are shallower, so that both fit the L2 cache.
inline Index block_depth(const Product& p) {
  const Index blocks = ceil_div(p.k, p.form == Form::tn ? kDepth / 2 : kDepth);
  return std::min(p.k, ceil_div(ceil_div(p.k, blocks), 16) * 16);
}

// For the block of B that starts at `first`. Weights come from main memory, and each is used by few rows.
inline Fetcher fetch_b(const Product& p, Index first, Index steps) {
  const Index depth = std::min(block_depth(p), p.k - first);
  if (p.form == Form::nt) return Fetcher(p.b.from(0, first), p.n, depth, steps);
  return Fetcher(p.b.from(first), depth, p.n, steps);
}

void gemm(const Product& product, const Product& next, float* scratch) {
  const auto [form, a, b, c, m, n, k, accumulate] = product;
  float* panels = scratch;
  float* bands = panels + (kTileColumns + 8) * kDepth;
  float* spare = bands + (kTileRows + 8) * kDepth;
  for (Index first = 0; first < k; first += block_depth(product)) {
    const Index depth = std::min(block_depth(product), k - first);
    if (form == Form::nt) {
      pack_transposed<kPanel>(b.from(0, first), depth, n, panels, spare);
    } else {
      pack<kPanel>(b.from(first), depth, n, panels, spare);
    }
    if (form == Form::tn) pack<kBand>(a.from(first), depth, m, bands, spare);
    const Index steps = ceil_div(n, kPanel) * ceil_div(depth, Fetcher::kInterval),
                strips = ceil_div(m, kStrip);
    Fetcher next_b = first + depth < k ? fetch_b(product, first + depth, strips * steps)
                                       : fetch_b(next, 0, strips * steps);
    for (Index row = 0; row < m; row += kStrip) {
      const Index rows = std::min<Index>(kStrip, m - row), after = std::min<Index>(kStrip, m - row - rows);
      Block block{{}, 1, panels, kPanel, c.floats(row), c.stride, depth, accumulate || first > 0};
      Fetcher next_a, next_c(c.from(row + rows), after, n, steps);
      if (form == Form::tn) {
        block.a_step = kBand;
        for (Index i = 0; i < rows; ++i)
          block.a[i] = bands + row / kBand * panel_floats(kBand, depth) + row % kBand + i;
      } else {
        for (Index i = 0; i < rows; ++i)
          block.a[i] = read(a.at(row + i, first), a.dtype, depth, spare + i * (kDepth + 16));
        next_a = Fetcher(a.from(row + rows, first), after, depth, steps);
      }
      multiply_strip(block, rows, n, next_a, next_b, next_c);
    }
  }
}
