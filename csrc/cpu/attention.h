// Attention, forward and backward. Included through isa.h only.
//
// Scores exist for kKeys x kQueries at a time, with the queries along the vectors. Softmax then needs no sum
// across lanes, and heads may have any size. Backward computes the scores again.

constexpr int kQueries = std::max(kPanel, 32), kQueryVectors = kQueries / kLanes;
static_assert(kQueries <= Attention::kMostQueries);
constexpr Index kKeys = Attention::kKeys;

struct Strided {
  const float* data;
  Index row_step, depth_step;
};

// C [m, n] (+)= A [m, depth] B [depth, n], all in the cache. n is a whole number of vectors.
NOINLINE void small_product(Strided a, const float* b, float* c, Index stride, Index m, Index n, Index depth,
                            bool accumulate) {
  Block block{{}, a.depth_step, b, stride, kPanel, c, stride, depth, accumulate};
  for (Index row = 0, rows = 0; row < m; row += rows, block.c += rows * stride) {
    rows = strip_rows(m - row);
    for (int i = 0; i < kStrip; ++i) block.a[i] = a.data + (row + i) * a.row_step;
    multiply_strip(block, rows, n);
  }
}

// One key head of one sample, with its share of the queries that read it.
class AttentionTask {
 public:
  AttentionTask(const Attention& a, Index task, float* scratch)
      : a_(a),
        part_(task % a.parts),
        group_(task / a.parts % a.groups),
        sample_(task / a.parts / a.groups),
        key_stride_(ceil_div(a.key_size, kLanes) * kLanes),
        value_stride_(ceil_div(a.value_size, kLanes) * kLanes),
        free_(scratch) {
    keys_ = rows_as_floats(a.key.of(sample_, group_), a.keys, a.key_size, take(a.keys * key_stride_));
    values_ = rows_as_floats(a.value.of(sample_, group_), a.keys, a.value_size, take(a.keys * value_stride_));
    queries_ = take(a.key_size * kQueries);
    scores_ = take(kKeys * kQueries);
    spare_ = take(kLanes * std::max(key_stride_, value_stride_));
  }

  void forward() {
    float* totals = take(value_stride_ * kQueries);
    each_query_block([&] { forward_block(totals); });
  }

  void backward(const AttentionGradients& d) {
    const Gradients g{take(a_.keys * key_stride_),    take(a_.keys * value_stride_),
                      take(key_stride_ * kQueries),   take(value_stride_ * kQueries),
                      take(value_stride_ * kQueries), take(key_stride_ * kQueries),
                      take(kKeys * kQueries)};
    std::fill_n(g.keys, a_.keys * key_stride_, 0.f);
    std::fill_n(g.values, a_.keys * value_stride_, 0.f);
    each_query_block([&] { backward_block(d, g); });
    const Index copy = part_ * a_.batch + sample_;
    const Matrix d_key = d.key.of(copy, group_), d_value = d.value.of(copy, group_);
    for (Index key = 0; key < a_.keys; ++key) {
      if (key + 8 < a_.keys) {
        prefetch(d_key.at(key + 8), a_.key_size * d_key.item_size());
        prefetch(d_value.at(key + 8), a_.value_size * d_value.item_size());
      }
      write(g.keys + key * key_stride_, a_.key_size, d_key.at(key), d_key.dtype);
      write(g.values + key * value_stride_, a_.value_size, d_value.at(key), d_value.dtype);
    }
  }

 private:
  struct Range {
    Index first, end;
  };

  // Those of the keys and values are sums over the task. The others are for one block of queries.
  struct Gradients {
    float *keys, *values;
    float *queries, *output;          // [size, kQueries]
    float *output_rows, *query_rows;  // [kQueries, size]. The latter holds the queries themselves.
    float* scores;
  };

  float* take(Index floats) { return std::exchange(free_, free_ + ceil_div(floats, 16) * 16); }

  // With each row filled up to whole vectors.
  static float* rows_as_floats(Matrix source, Index rows, Index n, float* target) {
    const Index stride = ceil_div(n, kLanes) * kLanes;
    for (Index row = 0; row < rows; ++row) {
      if (row + 8 < rows) prefetch(source.at(row + 8), n * source.item_size());
      each_vector(n, [=, from = source.at(row)](Index i, auto count) {
        store(target + row * stride + i, load(from, source.dtype, i, count));
      });
    }
    return target;
  }

  // [size, kQueries], each query times its factor, to rows of `target`.
  void write_transposed(const float* source, Index size, const Floats* factors, Matrix target) const {
    for (Index v = 0; v < vectors_; ++v) {
      each_vector(size, [&](Index first, auto count) {
        Floats block[kLanes] = {};
        for (Index i = 0; i < count; ++i)
          block[i] = load(source + (first + i) * kQueries + v * kLanes) * factors[v];
        transpose(block);
        for (Index i = 0; i < std::min<Index>(kLanes, count_ - v * kLanes); ++i)
          store(target.at(v * kLanes + i), target.dtype, first, block[i], count);
      });
    }
  }

  Matrix block_of(const Heads& heads) const { return heads.of(sample_, head_).from(first_); }

  // The rows of a block lie far apart, so the hardware does not see them coming.
  INLINE void fetch(const Heads& heads, Index size) const {
    const Matrix rows = block_of(heads);
    for (Index q = 0; q < count_; ++q) prefetch(rows.at(q), size * rows.item_size());
  }

  Index first_row() const { return (sample_ * a_.heads + head_) * a_.queries + first_; }

  // The parts take turns, since under a causal mask later queries cost more.
  template <class Body>
  void each_query_block(const Body& body) {
    const Index sharers = a_.heads / a_.groups, blocks = ceil_div(a_.queries, kQueries);
    for (Index i = part_; i < sharers * blocks; i += a_.parts) {
      head_ = group_ * sharers + i % sharers, first_ = i / sharers * kQueries;
      count_ = std::min<Index>(kQueries, a_.queries - first_), vectors_ = ceil_div(count_, kLanes);
      pack_transposed<kQueries>(block_of(a_.query), a_.key_size, count_, queries_, spare_);
      for (Index q = 0; a_.dropout.rows && q < kQueries; ++q)
        streams_[q] = a_.dropout.rows[first_row() + std::min(q, count_ - 1)];
      if (first_ != ranges_from_) read_ranges(), ranges_from_ = first_;
      body();
    }
  }

  // The lanes past the last query repeat its range.
  void read_ranges() {
    const Index row = sample_ * a_.range_stride + first_;
    for (Index q = 0; q < kQueries; ++q) {
      firsts_[q] = a_.firsts[row + std::min(q, count_ - 1)];
      ends_[q] = a_.ends[row + std::min(q, count_ - 1)];
    }
    std::int32_t least_first = firsts_[0], most_first = firsts_[0], least_end = ends_[0], most_end = ends_[0];
    for (Index q = 0; q < kQueries; ++q) {
      least_first = std::min(least_first, firsts_[q]), most_first = std::max(most_first, firsts_[q]);
      least_end = std::min(least_end, ends_[q]), most_end = std::max(most_end, ends_[q]);
    }
    seen_by_any_ = {std::max<Index>(least_first, 0), std::min<Index>(most_end, a_.keys)};
    seen_by_all_ = {most_first, least_end};
  }

  // body(first key, keys) for each block that these queries can see, with its unscaled scores in place.
  // Blocks end at multiples of kKeys, so that a range gives the same bits as the mask that it stands for.
  template <class Body>
  void each_key_block(const Body& body) {
    for (Index block = seen_by_any_.first / kKeys * kKeys; block < seen_by_any_.end; block += kKeys) {
      const Index first = std::max(block, seen_by_any_.first), end = std::min(block + kKeys, seen_by_any_.end);
      if (!is_in_a_range(first, end) || (a_.hidden && is_all_hidden(first, end - first))) continue;
      small_product({keys_ + first * key_stride_, key_stride_, 1}, queries_, scores_, kQueries, end - first,
                    vectors_ * kLanes, a_.key_size, false);
      for (Index key = first; key < std::min(end, seen_by_all_.first); ++key)
        hide_outside_ranges(key, scores_ + (key - first) * kQueries);
      for (Index key = std::max({first, seen_by_all_.first, seen_by_all_.end}); key < end; ++key)
        hide_outside_ranges(key, scores_ + (key - first) * kQueries);
      for (Index key = first; a_.hidden && key < end; ++key)
        hide_masked(key, scores_ + (key - first) * kQueries);
      body(first, end - first);
    }
  }

  bool is_in_a_range(Index first, Index end) const {
    for (Index q = count_ - 1; q >= 0; --q) {
      if (std::max<Index>(firsts_[q], first) < std::min<Index>(ends_[q], end)) return true;
    }
    return false;
  }

  const std::uint8_t* hidden(Index key) const {
    return a_.hidden + sample_ * a_.hidden_stride + key * a_.queries + first_;
  }

  bool is_all_hidden(Index first, Index keys) const {
    for (Index key = first; key < first + keys; ++key) {
      if (std::memchr(hidden(key), 0, count_)) return false;
    }
    return true;
  }

  INLINE void hide_masked(Index key, float* scores) const {
    const std::uint8_t* __restrict is_hidden = hidden(key);
    for (Index q = 0; q < count_; ++q) scores[q] = is_hidden[q] ? kMinusInfinity : scores[q];
  }

  INLINE void hide_outside_ranges(std::int32_t key, float* scores) const {
    for (Index q = 0; q < vectors_ * kLanes; q += kLanes) {
      Ints firsts, ends;
      std::memcpy(&firsts, firsts_ + q, sizeof firsts);
      std::memcpy(&ends, ends_ + q, sizeof ends);
      const Floats begun = select(firsts > key, splat(kMinusInfinity), load(scores + q));
      store(scores + q, select(ends > key, begun, splat(kMinusInfinity)));
    }
  }

  INLINE Ints is_dropped(Index key, Index v) const {
    return dropped(streams_ + v * kLanes, a_.dropout.columns[key], a_.dropout.threshold);
  }

  void forward_block(float* totals) {
    Floats peaks[kQueryVectors], sums[kQueryVectors] = {};
    for (Floats& peak : peaks) peak = splat(std::numeric_limits<float>::lowest());
    std::fill_n(totals, a_.value_size * kQueries, 0.f);
    const float sharpness = a_.scale * kLog2OfE;
    fetch(a_.output, a_.value_size);
    each_key_block([&](Index first, Index keys) {
      for (Index v = 0; v < vectors_; ++v) {
        float* scores = scores_ + v * kLanes;
        Floats peak = peaks[v], sum{};
        for (Index key = 0; key < keys; ++key) peak = larger(load(scores + key * kQueries), peak);
        for (Index key = 0; key < keys; ++key) {
          const Floats weight = exp2_negative((load(scores + key * kQueries) - peak) * sharpness);
          sum += weight;
          store(scores + key * kQueries, weight);
        }
        for (Index key = 0; a_.dropout.rows && key < keys; ++key) {
          float* weights = scores + key * kQueries;
          store(weights, select(is_dropped(first + key, v), Floats{}, load(weights)));
        }
        const Floats fade = exp2_negative((peaks[v] - peak) * sharpness);
        peaks[v] = peak, sums[v] = sums[v] * fade + sum;
        for (Index i = 0; first > seen_by_any_.first && i < a_.value_size; ++i) {
          float* total = totals + i * kQueries + v * kLanes;
          store(total, load(total) * fade);
        }
      }
      small_product({values_ + first * value_stride_, 1, value_stride_}, scores_, totals, kQueries,
                    a_.value_size, vectors_ * kLanes, keys, true);
    });
    each_vector(count_, [&](Index q, auto count) {
      Floats& sum = sums[q / kLanes];
      sum = select(sum == 0.f, Floats{}, 1.f / sum);  // A query that sees nothing gives zeros.
      store(a_.peaks + first_row() + q, peaks[q / kLanes], count);
      store(a_.shares + first_row() + q, sum, count);
      sum /= a_.dropout.kept;
    });
    write_transposed(totals, a_.value_size, sums, block_of(a_.output));
  }

  void backward_block(const AttentionGradients& d, const Gradients& g) {
    const Matrix d_output = block_of(d.output), output = block_of(a_.output);
    fetch(a_.output, a_.value_size);
    rows_as_floats(d_output, count_, a_.value_size, g.output_rows);
    rows_as_floats(block_of(a_.query), count_, a_.key_size, g.query_rows);
    pack_transposed<kQueries>(float_matrix(g.output_rows, value_stride_), a_.value_size, count_, g.output,
                              spare_);
    float peaks[kQueries] = {}, shares[kQueries] = {}, means[kQueries] = {};
    for (Index q = 0; q < count_; ++q) {
      peaks[q] = a_.peaks[first_row() + q], shares[q] = a_.shares[first_row() + q];
      means[q] = dot(d_output.at(q), output.at(q), output.dtype, a_.value_size);
    }
    std::fill_n(g.queries, a_.key_size * kQueries, 0.f);
    const Index width = vectors_ * kLanes;
    fetch(d.query, a_.key_size);
    each_key_block([&](Index first, Index keys) {
      const float *key_rows = keys_ + first * key_stride_, *value_rows = values_ + first * value_stride_;
      small_product({value_rows, value_stride_, 1}, g.output, g.scores, kQueries, keys, width, a_.value_size,
                    false);
      for (Index q = 0; q < width; q += kLanes) {
        const Floats peak = load(peaks + q), share = load(shares + q), mean = load(means + q);
        a_.dropout.rows ? softmax_backward<true>(first, keys, q, peak, share, mean, g.scores)
                        : softmax_backward<false>(first, keys, q, peak, share, mean, g.scores);
      }
      small_product({key_rows, 1, key_stride_}, g.scores, g.queries, kQueries, a_.key_size, width, keys,
                    true);
      small_product({g.scores, kQueries, 1}, g.query_rows, g.keys + first * key_stride_, key_stride_, keys,
                    key_stride_, count_, true);
      small_product({scores_, kQueries, 1}, g.output_rows, g.values + first * value_stride_, value_stride_,
                    keys, value_stride_, count_, true);
    });
    Floats ones[kQueryVectors];
    for (Floats& one : ones) one = splat(1);
    write_transposed(g.queries, a_.key_size, ones, block_of(d.query));
  }

  // The scores become the weights after dropout, and the gradient of those becomes that of the scores.
  template <bool Drops>
  INLINE void softmax_backward(Index first, Index keys, Index q, Floats peak, Floats share, Floats mean,
                               float* d_scores) {
    const float scale = a_.scale, sharpness = scale * kLog2OfE, boost = 1 / a_.dropout.kept;
    float* scores = scores_;
    for (Index key = 0, at = q; key < keys; ++key, at += kQueries) {
      const Floats weight = exp2_negative((load(scores + at) - peak) * sharpness) * share;
      const Floats used =
          Drops ? select(is_dropped(first + key, q / kLanes), Floats{}, weight * boost) : weight;
      store(scores + at, used);
      store(d_scores + at, (used * load(d_scores + at) - weight * mean) * scale);
    }
  }

  const Attention& a_;
  const Index part_, group_, sample_, key_stride_, value_stride_;
  float *free_, *keys_, *values_, *spare_;
  float *queries_, *scores_;                              // [size or keys, kQueries]
  Index head_ = 0, first_ = 0, count_ = 0, vectors_ = 0;  // The current block of queries,
  Index streams_[kQueries];                               // and where their dropout masks come from.
  std::int32_t firsts_[kQueries], ends_[kQueries];        // The keys that each of them sees.
  Range seen_by_any_, seen_by_all_;
  Index ranges_from_ = -1;  // The heads that share a key head share the ranges too.
};

void attend(const Attention& a, const AttentionGradients* d, Index task, float* scratch) {
  AttentionTask work(a, task, scratch);
  d ? work.backward(*d) : work.forward();
}
