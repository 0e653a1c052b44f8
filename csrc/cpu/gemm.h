// The matrix product of one tile. Included through isa.h only.
//
// B is packed into panels that stream from the L2 cache, past a strip of A's rows. Packing is also where rows
// are gathered and 16-bit numbers become floats.

static_assert(kBand % kStrip == 0 && kBand % kLanes == 0);

// The width of a transposed A's panels. CPUs with narrow vectors often have an L1 cache of 32 KB, which a
// strip overflows if it shares its cache lines with the rest of the band.
constexpr int kBandPanel = kLanes < 16 ? kStrip : kBand;

INLINE void prefetch(const char* data, Index bytes) {
  for (Index offset = 0; offset < bytes; offset += 64) __builtin_prefetch(data + offset);
}

// From one panel to the next. The extra cache line spreads the panels over the cache's sets.
INLINE Index panel_floats(Index width, Index depth) { return width * depth + 16; }

// [depth, n] into panels of [depth, Width], with zeros up to a whole vector. A vector that is wider than the
// panel spills into the next row before it is written, or into the extra cache line.
template <int Width>
NOINLINE void pack(const Matrix source, Index depth, Index n, float* panels, float* spare) {
  constexpr Index kAhead = 4, kWhole = Width - Width % kLanes;
  const Index to_next_panel = panel_floats(Width, depth);
  for (Index k = 0; k < depth; ++k) {
    if (k + kAhead < depth) prefetch(source.at(k + kAhead), n * source.item_size());
    const float* row = read(source.at(k), source.dtype, n, spare);
    float* target = panels + k * Width;
    Index column = 0;
    for (; kWhole < Width && column + kWhole + kLanes <= n; column += Width, target += to_next_panel) {
      UNROLLED for (int i = 0; i < Width; i += kLanes) store(target + i, load(row + column + i));
    }
    for (; column + Width <= n; column += Width, target += to_next_panel) {
      UNROLLED for (int i = 0; i < kWhole; i += kLanes) store(target + i, load(row + column + i));
      std::memcpy(target + kWhole, row + column + kWhole, (Width - kWhole) * sizeof(float));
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

// What one strip fetches for later ones. Wishes past the capacity are dropped.
class Wishes {
 public:
  INLINE void add(const Matrix& matrix, Index first, Index end, Index columns) {
    const Index each = ceil_div(columns * matrix.item_size(), kWishBytes);
    const Index row_bytes = matrix.stride * matrix.item_size();
    int count = count_;
    for (Index row = first; row < end && count + each <= kCapacity; ++row, count += each) {
      const char* data = matrix.data + (matrix.gather ? matrix.gather[row] : row) * row_bytes;
      // A fixed number of them is quicker to write. Those past the row's end are overwritten.
      UNROLLED for (int i = 0; i < kMostInARow; ++i) list_[count + i] = data + i * kWishBytes;
    }
    count_ = count;
  }

  INLINE void give_to(Block& block) const { block.wishes = list_, block.wish_count = count_; }

 private:
  static constexpr int kCapacity = kTileColumns / kPanel * kDepth / kWishInterval;
  static constexpr int kMostInARow = std::max(kTileColumns, kDepth) * sizeof(float) / kWishBytes;
  Wish list_[kCapacity + kMostInARow];
  int count_ = 0;
};

// k is cut into about equal blocks.
inline Index block_depth(const Product& p) {
  const Index blocks = ceil_div(p.k, kDepth);
  return std::min(p.k, ceil_div(ceil_div(p.k, blocks), 16) * 16);
}

struct Rectangle {
  Matrix matrix;
  Index rows, columns;
};

// The block of B that starts at `first`, as it lies in memory.
inline Rectangle block_of_b(const Product& p, Index first) {
  const Index depth = std::min(block_depth(p), p.k - first);
  if (p.form == Form::nt) return {p.b.from(0, first), p.n, depth};
  return {p.b.from(first), depth, p.n};
}

INLINE void wish_first_strip(const Product& p, Index first, Wishes& wishes) {
  const Index depth = std::min(block_depth(p), p.k - first), rows = std::min<Index>(kStrip, p.m);
  if (p.form != Form::tn) wishes.add(p.a.from(0, first), 0, rows, depth);
  wishes.add(p.c, 0, rows, p.n);
}

// A B that is compact already does not repay packing, except in the long loop of AVX2, which it slows by 40%.
inline bool reads_b_in_place(const Product& p) {
  const bool is_compact = p.b.dtype == Dtype::float32 && !p.b.gather && p.b.stride <= kTileColumns;
  const bool suits_the_loop = kTurn == kWishInterval || p.m <= kStrip;
  return p.form != Form::nt && is_compact && suits_the_loop && p.n % kLanes == 0;
}

// A product's way through one block of k.
class Pass {
 public:
  Pass(const Product& p, Index first, float* scratch)
      : p_(p),
        first_(first),
        depth_(std::min(block_depth(p), p.k - first)),
        a_(p.form == Form::tn ? p.a.from(first) : p.a.from(0, first)),
        panels_(scratch),
        band_(panels_ + (kTileColumns + 8) * kDepth),
        spare_(band_ + (kBand + 8) * kDepth) {}

  void run(const Product& next, const Epilogue* epilogue) {
    const bool is_last = first_ + depth_ == p_.k, in_place = reads_b_in_place(p_);
    const Matrix b = block_of_b(p_, first_).matrix;
    if (p_.form == Form::nt) {
      pack_transposed<kPanel>(b, depth_, p_.n, panels_, spare_);
    } else if (!in_place) {
      pack<kPanel>(b, depth_, p_.n, panels_, spare_);
    }
    // Weights come from main memory, and each is used by few rows. Every strip fetches its share of the next.
    const Product& coming = is_last ? next : p_;
    const Index coming_first = is_last ? 0 : first_ + depth_;
    const Rectangle next_b = block_of_b(coming, coming_first);
    const Index share = ceil_div(next_b.rows, ceil_div(p_.m, kStrip));
    const Index to_next_panel = in_place ? kPanel : panel_floats(kPanel, depth_);
    const bool accumulates = p_.accumulate || first_ > 0;
    for (Index row = 0, end = 0, fetched = 0; row < p_.m; row = end, fetched += share) {
      end = row + (p_.form == Form::tn ? std::min<Index>(kStrip, p_.m - row) : strip_rows(p_.m - row));
      Block block{{}, 1, panels_, kPanel, to_next_panel, p_.c.floats(row), p_.c.stride, depth_, accumulates};
      if (in_place) block.b = b.floats(0), block.b_stride = b.stride;
      Wishes wishes;
      p_.form == Form::tn ? read_columns(row, block, wishes) : read_rows(row, end, block, wishes);
      wishes.add(p_.c, end, std::min(end + kStrip, p_.m), p_.n);
      if (end == p_.m) wish_first_strip(coming, coming_first, wishes);
      for (int i = 0; is_last && epilogue && i < epilogue->operand_count; ++i)
        wishes.add(epilogue->operands[i], row, end, p_.n);
      wishes.add(next_b.matrix, fetched, std::min(fetched + share, next_b.rows), next_b.columns);
      wishes.give_to(block);
      multiply_strip(block, end - row, p_.n);
      if (is_last && epilogue) epilogue->finish(row, end);
    }
  }

 private:
  // Both point the block at its strip of A, and wish for what follows that.
  INLINE void read_rows(Index row, Index end, Block& block, Wishes& wishes) const {
    for (Index i = 0; i < end - row; ++i)
      block.a[i] = read(a_.at(row + i), a_.dtype, depth_, spare_ + i * (kDepth + 16));
    wishes.add(a_, end, std::min(end + kStrip, p_.m), depth_);
  }

  INLINE void read_columns(Index row, Block& block, Wishes& wishes) const {
    const Index within = row % kBand, next = row - within + kBand;
    if (within == 0)
      pack<kBandPanel>(a_.from(0, row), depth_, std::min<Index>(kBand, p_.m - row), band_, spare_);
    const float* strip = band_ + within / kBandPanel * panel_floats(kBandPanel, depth_) + within % kBandPanel;
    block.a_step = kBandPanel;
    for (Index i = 0; i < kStrip; ++i) block.a[i] = strip + i;
    if (next < p_.m)
      wishes.add(a_.from(0, next), depth_ * within / kBand, depth_ * (within + kStrip) / kBand, kBand);
  }

  const Product& p_;
  const Index first_, depth_;
  const Matrix a_;
  float *panels_, *band_, *spare_;
};

void gemm(const Product& product, const Product& next, const Epilogue* epilogue, float* scratch) {
  for (Index first = 0; first < product.k; first += block_depth(product))
    Pass(product, first, scratch).run(next, epilogue);
}
