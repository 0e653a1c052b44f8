// The innermost matrix product, whose sums stay in registers. Included through isa.h only.

constexpr int kPanel = kPanelVectors * kLanes;
static_assert(kTileRows % kStrip == 0 && kTileColumns % kPanel == 0 && kPanel <= kWidestPanel);

// Walks over a rectangle that will be needed soon, a few cache lines a step. Taken between multiplications,
// the steps are free; in one burst they would stall as long as the loads that they are meant to speed up.
class Fetcher {
 public:
  static constexpr Index kInterval = 16;  // Outer products between steps.

  Fetcher() = default;
  Fetcher(const Matrix& matrix, Index rows, Index columns, Index steps)
      : matrix_(matrix), rows_(rows), bytes_(columns * matrix.item_size()) {
    while (stride_ < 8 * 64 && rows * ceil_div(bytes_, stride_) > steps) stride_ *= 2;
  }

  INLINE void step() {
    if (next_ >= end_) {
      if (row_ >= rows_) return;
      next_ = matrix_.at(row_++);
      end_ = next_ + bytes_;
    }
    const char *line = next_, *stop = std::min(end_, next_ + stride_);
    for (; line < stop; line += 64) __builtin_prefetch(line, 0, 2);
    next_ = line;
  }

 private:
  Matrix matrix_;
  Index rows_ = 0, bytes_ = 0, row_ = 0, stride_ = 64;
  const char *next_ = nullptr, *end_ = nullptr;
};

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
};

template <int Rows, int Vectors, class... Fetchers>
NOINLINE void multiply_block(const Block& block, Fetchers&... fetchers) {
  Floats sums[Rows][Vectors] = {};
  const float *a[Rows], *b = block.b;
  UNROLLED for (int row = 0; row < Rows; ++row) a[row] = block.a[row];
  const Index a_step = block.a_step, b_stride = block.b_stride, end = block.depth * a_step;
  Index at = 0;
  do {
    (fetchers.step(), ...);
    const Index stop = sizeof...(fetchers) ? std::min(end, at + Fetcher::kInterval * a_step) : end;
    // Not unrolled: compilers then move the sums from register to register.
    do {
      UNROLLED for (int row = 0; row < Rows; ++row) {
        UNROLLED for (int v = 0; v < Vectors; ++v) sums[row][v] += a[row][at] * load(b + v * kLanes);
      }
      at += a_step, b += b_stride;
    } while (at != stop);
  } while (at != end);
  float* c = block.c;
  const Index c_stride = block.c_stride;
  const bool accumulate = block.accumulate;
  UNROLLED for (int row = 0; row < Rows; ++row, c += c_stride) {
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      store(c + v * kLanes, accumulate ? load(c + v * kLanes) + sums[row][v] : sums[row][v]);
    }
  }
}

template <int Rows = kStrip, int Vectors = kPanelVectors, class... Fetchers>
INLINE void multiply(const Block& block, Index rows, Index vectors, Fetchers&... fetchers) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply<Rows - 1, Vectors>(block, rows, vectors, fetchers...);
  }
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return multiply<Rows, Vectors - 1>(block, rows, vectors, fetchers...);
  }
  multiply_block<Rows, Vectors>(block, fetchers...);
}
