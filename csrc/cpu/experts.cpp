// The sorted rows go through the layer in waves. Each wave has three stages, and within a stage every task
// writes its own piece of memory: no atomics, no per-thread copy of the output, and a busy expert is simply
// more tiles. The GEMMs read tokens through an index, so no permuted copy of them is made either.
#include "experts.h"

#include "parallel.h"
#include "schedule.h"

namespace megatron {
namespace {

// A wave bounds the memory. The larger it is, the fewer experts are split and the less threads wait.
constexpr Index kWaveFloats = 6 << 20;
constexpr Index kLeastWaveRows = 1024;
constexpr Index kLine = 16;  // Floats in a cache line.

Index whole_lines(Index floats) { return ceil_div(floats, kLine) * kLine; }

Index floats_per_row(const Sizes& s) {
  return whole_lines(s.hidden) + whole_lines(s.ffn) + whole_lines(s.width()) + ceil_div(s.ffn, kTileColumns);
}

Index wave_capacity(const Sizes& s) {
  return std::min(s.tokens * s.slots, std::max(kLeastWaveRows, kWaveFloats / floats_per_row(s)));
}

// The epilogue that calls body(row) for rows counted from `first`.
template <class Body>
struct EachRow : Epilogue {
  EachRow(Index first, std::initializer_list<Matrix> touched, Body body) : first(first), body(body) {
    for (const Matrix& matrix : touched) {
      if (matrix) operands[operand_count++] = matrix.from(first);
    }
  }

  void finish(Index row, Index end) const override {
    for (; row < end; ++row) body(first + row);
  }

  Index first;
  Body body;
};

// One wave on its way through the layer. Its rows are numbered from 0.
class WavePass {
 public:
  WavePass(const Layer& layer, const Wave& wave, const Machine& machine)
      : layer_(layer),
        s_(layer.sizes),
        w_(layer.weights),
        wave_(wave),
        k_(*machine.kernels),
        threads_(machine.threads),
        pair_(layer.pair + wave.first),
        token_(wave.rows),
        scale_(wave.rows) {
    for (Index row = 0; row < wave.rows; ++row) {
      token_[row] = pair_[row] / s_.slots;
      scale_[row] = layer.probs[pair_[row]];
    }
    input_ = layer.input.gathered(token_.data());
    if (layer.pre) pre_ = layer.pre.from(wave.first);
    scratch_ = machine.workspace;
    float* free = scratch_ + threads_ * kGemmScratch;
    const auto take = [&](Index stride) {
      return float_matrix(std::exchange(free, free + wave.rows * stride), stride);
    };
    result_ = take(whole_lines(s_.hidden));
    scaled_ = take(whole_lines(s_.ffn));
    wide_ = take(whole_lines(s_.width()));
    d_scale_ = take(ceil_div(s_.ffn, kTileColumns));
  }

  void forward(Matrix output);
  void backward(Matrix d_output, Matrix d_input, float* d_probs, const Weights& d_weights);

 private:
  // From X W1' to H and s A, for columns of the gate and the same columns of the up half.
  auto activation(Matrix pre, const Tile& tile) const {
    const Span& span = wave_.spans[tile.product];
    const Index gate = tile.column, up = s_.ffn + gate, n = tile.columns, expert = span.expert;
    return EachRow(span.first + tile.row, {scaled_.from(0, gate)}, [=](Index row) {
      for (Index column = gate; column < s_.width(); column += s_.ffn) {
        if (w_.b1) k_.add(pre.floats(row, column), 1, w_.b1.at(expert, column), w_.b1.dtype, n);
        if (pre_ && pre_.data != pre.data)
          k_.write(pre.floats(row, column), n, pre_.at(row, column), pre_.dtype);
      }
      k_.activate(layer_.activation, pre.floats(row, gate), s_.gated ? pre.floats(row, up) : nullptr,
                  scale_[row], scaled_.floats(row, gate), n);
    });
  }

  // From Z to s A, which takes its place, dH, and these columns' share of ds.
  auto activation_backward(const Tile& tile) const {
    const Index gate = tile.column, up = s_.ffn + gate, n = tile.columns;
    const auto up_half = [&](Matrix matrix) { return s_.gated ? matrix.from(0, up) : Matrix{}; };
    const auto touched = {pre_.from(0, gate), up_half(pre_), wide_.from(0, gate), up_half(wide_)};
    return EachRow(wave_.spans[tile.product].first + tile.row, touched, [=](Index row) {
      float widened[2][kTileColumns];
      *d_scale_.floats(row, gate / kTileColumns) = k_.activate_backward(
          layer_.activation, k_.read(pre_.at(row, gate), pre_.dtype, n, widened[0]),
          s_.gated ? k_.read(pre_.at(row, up), pre_.dtype, n, widened[1]) : nullptr, scale_[row],
          scaled_.floats(row, gate), wide_.floats(row, gate), s_.gated ? wide_.floats(row, up) : nullptr, n);
    });
  }

  // dH W1 and the weights' gradients. That of a bias is a product with a single row.
  std::vector<Product> gradient_products(const Weights& d) {
    static float one = 1;
    const Index hidden = s_.hidden, width = s_.width();
    std::vector<Product> products;
    for (const auto [e, first, rows] : wave_.spans) {
      const Matrix d_pre = wide_.from(first), d_output = d_output_.from(first);
      const Matrix ones = float_matrix(&one, 0), scale = float_matrix(&scale_[first], 1);
      products.push_back({Form::nn, d_pre, w_.w1.from(e * width), result_.from(first), rows, hidden, width});
      if (d.w1)
        products.push_back(
            {Form::tn, d_pre, input_.from(first), d.w1.from(e * width), width, hidden, rows, true});
      if (d.w2)
        products.push_back(
            {Form::tn, d_output, scaled_.from(first), d.w2.from(e * hidden), hidden, s_.ffn, rows, true});
      if (d.b1) products.push_back({Form::tn, ones, d_pre, d.b1.from(e), 1, width, rows, true});
      if (d.b2) products.push_back({Form::tn, scale, d_output, d.b2.from(e), 1, hidden, rows, true});
    }
    return products;
  }

  // Each `together` products in a row have one shape and share their tiles. The last of them gets
  // epilogue_of(tile), unless that is null.
  template <class EpilogueOf>
  void multiply(const std::vector<Product>& products, Index together, const EpilogueOf& epilogue_of) {
    std::vector<Shape> shapes;
    for (size_t i = 0; i < products.size(); i += together)
      shapes.push_back({products[i].m, products[i].n, products[i].k});
    const std::vector<Tile> tiles = cut_into_tiles(shapes, threads_);
    const auto part = [&](Index index, Index i) {
      const Tile& tile = tiles[index];
      return products[tile.product * together + i].part(tile.row, tile.column, tile.rows, tile.columns);
    };
    parallel_for(tiles.size(), threads_, [&](Index index, Index next, int worker) {
      float* scratch = scratch_ + worker * kGemmScratch;
      for (Index i = 1; i < together; ++i) k_.gemm(part(index, i - 1), part(index, i), nullptr, scratch);
      if constexpr (std::is_null_pointer_v<EpilogueOf>) {
        k_.gemm(part(index, together - 1), part(next, 0), nullptr, scratch);
      } else {
        const auto epilogue = epilogue_of(tiles[index]);
        k_.gemm(part(index, together - 1), part(next, 0), &epilogue, scratch);
      }
    });
  }

  struct Row {
    Index expert, row;
  };

  std::vector<Row> rows_of_tokens(Index first, Index last) const {
    std::vector<Row> rows;
    rows.reserve((last + 1 - first) * s_.slots);
    for (const Span& span : wave_.spans) {
      const Index *tokens = token_.data(), *end = tokens + span.first + span.rows;
      const Index* token = std::lower_bound(tokens + span.first, end, first);
      for (; token < end && *token <= last; ++token) rows.push_back({span.expert, token - tokens});
    }
    return rows;
  }

  // Adds each row's result to its token's total, after prepare(expert, row). One task takes all the rows of a
  // token, in order. The first wave starts the totals.
  template <class Prepare>
  void add_results(Matrix total, const Prepare& prepare) {
    constexpr size_t kAhead = 3;
    const Index share = ceil_div(s_.tokens, 4 * Index{threads_});
    parallel_for(ceil_div(s_.tokens, share), threads_, [&](Index task, Index, int) {
      const Index first = task * share, last = std::min(first + share, s_.tokens) - 1;
      if (wave_.first == 0) std::fill(total.floats(first), total.floats(last, s_.hidden), 0.f);
      const std::vector<Row> rows = rows_of_tokens(first, last);
      for (size_t i = 0; i < rows.size(); ++i) {
        if (i + kAhead < rows.size()) {
          const float* coming = result_.floats(rows[i + kAhead].row);
          for (Index column = 0; column < std::min(s_.hidden, kTileColumns); column += kLine)
            __builtin_prefetch(coming + column);
        }
        const auto [expert, row] = rows[i];
        prepare(expert, row);
        k_.add(total.floats(token_[row]), 1, result_.at(row), Dtype::float32, s_.hidden);
      }
    });
  }

  const Layer& layer_;
  const Sizes& s_;
  const Weights& w_;
  const Wave& wave_;
  const Kernels& k_;
  const int threads_;
  const Index* pair_;
  std::vector<Index> token_;
  std::vector<float> scale_;
  float* scratch_;
  Matrix input_, d_output_, pre_;
  Matrix result_;   // Y in forward, dH W1 in backward.
  Matrix scaled_;   // s A
  Matrix wide_;     // H in forward, dH in backward.
  Matrix d_scale_;  // ds, in one part for each column of tiles.
};

void WavePass::forward(Matrix output) {
  // H is computed in its final place if that holds floats.
  const Matrix pre = pre_ && pre_.dtype == Dtype::float32 ? pre_ : wide_;
  const Index halves = s_.gated ? 2 : 1;
  std::vector<Product> up, down;
  for (const auto [e, first, rows] : wave_.spans) {
    for (Index column = 0; column < s_.width(); column += s_.ffn) {
      const Matrix w1 = w_.w1.from(e * s_.width() + column);
      up.push_back({Form::nt, input_.from(first), w1, pre.from(first, column), rows, s_.ffn, s_.hidden});
    }
    const Matrix w2 = w_.w2.from(e * s_.hidden);
    down.push_back({Form::nt, scaled_.from(first), w2, result_.from(first), rows, s_.hidden, s_.ffn});
  }
  multiply(up, halves, [&](const Tile& tile) { return activation(pre, tile); });
  multiply(down, 1, nullptr);
  add_results(output, [&](Index expert, Index row) {
    if (w_.b2) k_.add(result_.floats(row), scale_[row], w_.b2.at(expert), w_.b2.dtype, s_.hidden);
  });
}

void WavePass::backward(Matrix d_output, Matrix d_input, float* d_probs, const Weights& d_weights) {
  d_output_ = d_output.gathered(token_.data());
  std::vector<Product> z;
  for (const auto [e, first, rows] : wave_.spans) {
    const Matrix w2 = w_.w2.from(e * s_.hidden);
    z.push_back({Form::nn, d_output_.from(first), w2, scaled_.from(first), rows, s_.ffn, s_.hidden});
  }
  multiply(z, 1, [&](const Tile& tile) { return activation_backward(tile); });
  multiply(gradient_products(d_weights), 1, nullptr);
  add_results(d_input, [&](Index expert, Index row) {
    float total = w_.b2 ? k_.dot(d_output_.at(row), w_.b2.at(expert), w_.b2.dtype, s_.hidden) : 0;
    for (Index part = 0; part < d_scale_.stride; ++part) total += *d_scale_.floats(row, part);
    d_probs[pair_[row]] = total;
  });
}

std::vector<Wave> waves(const Layer& layer) {
  return cut_into_waves(layer.ends, layer.sizes.experts, wave_capacity(layer.sizes));
}

}  // namespace

Index workspace_floats(const Sizes& sizes, int threads) {
  return threads * kGemmScratch + wave_capacity(sizes) * floats_per_row(sizes);
}

void experts_forward(const Machine& machine, const Layer& layer, Matrix output) {
  for (const Wave& wave : waves(layer)) WavePass(layer, wave, machine).forward(output);
}

void experts_backward(const Machine& machine, const Layer& layer, Matrix d_output, Matrix d_input,
                      float* d_probs, const Weights& d_weights) {
  for (const Wave& wave : waves(layer)) {
    WavePass(layer, wave, machine).backward(d_output, d_input, d_probs, d_weights);
  }
}

}  // namespace megatron
