// The sorted rows go through the layer in waves. Each wave has three stages, and within a stage every task
// writes its own piece of memory: no atomics, no per-thread copy of the output, and a busy expert is simply
// more tiles. The GEMMs read tokens through an index, so no permuted copy of them is made either.
#include "experts.h"

#include "parallel.h"
#include "schedule.h"

namespace megatron {
namespace {

// A wave's buffers should stay in the last-level cache, yet have enough rows to repay packing the weights.
constexpr Index kWaveFloats = 2 << 20;
constexpr Index kLeastWaveRows = 1024;
constexpr Index kTileFloats = kTileRows * kTileColumns;
constexpr Index kThreadFloats = kGemmScratch + 2 * kTileFloats;
constexpr Index kLine = 16;  // Floats in a cache line.

Index whole_lines(Index floats) { return ceil_div(floats, kLine) * kLine; }

Index floats_per_row(const Sizes& s) {
  return whole_lines(s.hidden) + whole_lines(s.ffn) + whole_lines(s.width()) + ceil_div(s.ffn, kTileColumns);
}

Index wave_capacity(const Sizes& s) {
  return std::min(s.tokens * s.slots, std::max(kLeastWaveRows, kWaveFloats / floats_per_row(s)));
}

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
    float* free = scratch_ + threads_ * kThreadFloats;
    const auto take = [&](Index stride) {
      return float_matrix(std::exchange(free, free + wave.rows * stride), stride);
    };
    result_ = take(whole_lines(s_.hidden));
    scaled_ = take(whole_lines(s_.ffn));
    d_pre_ = take(whole_lines(s_.width()));
    d_scale_ = take(ceil_div(s_.ffn, kTileColumns));
  }

  void forward(Matrix output) {
    each_tile(s_.ffn, s_.hidden, [&](auto... where) { up_and_activate(where...); });
    each_tile(s_.hidden, s_.ffn, [&](auto... where) { down(where...); });
    each_row_by_token([&](Index, Index row) { add_result(output, row); });
  }

  void backward(Matrix d_output, Matrix d_input, float* d_probs, const Weights& d_weights) {
    d_output_ = d_output.gathered(token_.data());
    each_tile(s_.ffn, s_.hidden, [&](auto... where) { back_through_activation(where...); });
    multiply(gradient_products(d_weights));
    each_row_by_token([&](Index expert, Index row) {
      add_result(d_input, row);
      float total = w_.b2 ? k_.dot(d_output_.at(row), w_.b2.at(expert), w_.b2.dtype, s_.hidden) : 0;
      for (Index part = 0; part < d_scale_.stride; ++part) total += *d_scale_.floats(row, part);
      d_probs[pair_[row]] = total;
    });
  }

 private:
  // H = X W1' + b1 and s A, for columns of the gate and the same columns of the up half.
  void up_and_activate(Index expert, const Tile& tile, float* scratch) {
    const Index halves = s_.gated ? 2 : 1;
    const Matrix pre[2] = {float_matrix(scratch + kGemmScratch, kTileColumns),
                           float_matrix(scratch + kGemmScratch + kTileFloats, kTileColumns)};
    for (Index half = 0; half < halves; ++half) {
      const Matrix w1 = w_.w1.from(expert * s_.width() + half * s_.ffn + tile.column);
      k_.gemm({Form::nt, input_.from(tile.row), w1, pre[half], tile.rows, tile.columns, s_.hidden}, scratch);
    }
    for (Index i = 0, row = tile.row; i < tile.rows; ++i, ++row) {
      for (Index half = 0, column = tile.column; half < halves; ++half, column += s_.ffn) {
        if (w_.b1) k_.add(pre[half].floats(i), 1, w_.b1.at(expert, column), w_.b1.dtype, tile.columns);
        if (pre_) k_.write(pre[half].floats(i), tile.columns, pre_.at(row, column), pre_.dtype);
      }
      k_.activate(layer_.function, pre[0].floats(i), s_.gated ? pre[1].floats(i) : nullptr, scale_[row],
                  scaled_.floats(row, tile.column), tile.columns);
    }
  }

  // Y = (s A) W2' + s b2
  void down(Index expert, const Tile& tile, float* scratch) {
    const Matrix w2 = w_.w2.from(expert * s_.hidden + tile.column), y = result_.from(tile.row, tile.column);
    k_.gemm({Form::nt, scaled_.from(tile.row), w2, y, tile.rows, tile.columns, s_.ffn}, scratch);
    for (Index i = 0; w_.b2 && i < tile.rows; ++i) {
      k_.add(y.floats(i), scale_[tile.row + i], w_.b2.at(expert, tile.column), w_.b2.dtype, tile.columns);
    }
  }

  // Z = dO W2, and from it s A, dH and these columns' share of ds.
  void back_through_activation(Index expert, const Tile& tile, float* scratch) {
    const Index gate = tile.column, up = s_.ffn + tile.column, n = tile.columns;
    const Matrix z = float_matrix(scratch + kGemmScratch, kTileColumns);
    const Matrix w2 = w_.w2.from(expert * s_.hidden, tile.column);
    k_.gemm({Form::nn, d_output_.from(tile.row), w2, z, tile.rows, n, s_.hidden}, scratch);
    for (Index i = 0, row = tile.row; i < tile.rows; ++i, ++row) {
      *d_scale_.floats(row, tile.column / kTileColumns) =
          k_.activate_backward(layer_.function, k_.read(pre_.at(row, gate), pre_.dtype, n, scratch),
                               s_.gated ? k_.read(pre_.at(row, up), pre_.dtype, n, scratch + n) : nullptr,
                               scale_[row], z.floats(i), scaled_.floats(row, gate), d_pre_.floats(row, gate),
                               s_.gated ? d_pre_.floats(row, up) : nullptr, n);
    }
  }

  // dH W1 and the weights' gradients. That of a bias is a product with a single row.
  std::vector<Product> gradient_products(const Weights& d) {
    static float one = 1;
    const Index hidden = s_.hidden, width = s_.width();
    std::vector<Product> products;
    for (const auto [e, first, rows] : wave_.spans) {
      const Matrix d_pre = d_pre_.from(first), d_output = d_output_.from(first);
      const Matrix ones = float_matrix(&one, 0), scale = float_matrix(&scale_[first], 1);
      products.push_back({Form::nn, d_pre, w_.w1.from(e * width), result_.from(first), rows, hidden, width});
      if (d.w1)
        products.push_back({Form::tn, d_pre, input_.from(first), d.w1.from(e * width), width, hidden, rows});
      if (d.w2)
        products.push_back(
            {Form::tn, d_output, scaled_.from(first), d.w2.from(e * hidden), hidden, s_.ffn, rows});
      if (d.b1) products.push_back({Form::tn, ones, d_pre, d.b1.from(e), 1, width, rows});
      if (d.b2) products.push_back({Form::tn, scale, d_output, d.b2.from(e), 1, hidden, rows});
    }
    return products;
  }

  void add_result(Matrix total, Index row) {
    k_.add(total.floats(token_[row]), 1, result_.at(row), Dtype::float32, s_.hidden);
  }

  void multiply(const std::vector<Product>& products) {
    std::vector<Shape> shapes;
    for (const Product& product : products) shapes.push_back({product.m, product.n, product.k});
    run(shapes, [&](const Tile& tile, float* scratch) {
      k_.gemm(products[tile.product].part(tile.row, tile.column, tile.rows, tile.columns), scratch);
    });
  }

  // body(expert, tile, scratch) over a result of [the wave's rows, columns].
  template <class Body>
  void each_tile(Index columns, Index depth, const Body& body) {
    std::vector<Shape> shapes;
    for (const Span& span : wave_.spans) shapes.push_back({span.rows, columns, depth});
    run(shapes, [&](Tile tile, float* scratch) {
      const Span& span = wave_.spans[tile.product];
      tile.row += span.first;
      body(span.expert, tile, scratch);
    });
  }

  template <class Body>
  void run(const std::vector<Shape>& shapes, const Body& body) {
    const std::vector<Tile> tiles = cut_into_tiles(shapes, threads_);
    parallel_for(tiles.size(), threads_,
                 [&](Index i, int worker) { body(tiles[i], scratch_ + worker * kThreadFloats); });
  }

  // body(expert, row) for every row. One task takes all the rows of a token, in order.
  template <class Body>
  void each_row_by_token(const Body& body) {
    const Index share = ceil_div(s_.tokens, 8 * Index{threads_});
    parallel_for(ceil_div(s_.tokens, share), threads_, [&](Index task, int) {
      for (const Span& span : wave_.spans) {
        const Index *tokens = token_.data(), *end = tokens + span.first + span.rows;
        const Index* token = std::lower_bound(tokens + span.first, end, task * share);
        for (; token < end && *token < (task + 1) * share; ++token) body(span.expert, token - tokens);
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
  Matrix d_pre_;    // dH
  Matrix d_scale_;  // ds, in one part for each column of tiles.
};

std::vector<Wave> waves(const Layer& layer) {
  return cut_into_waves(layer.ends, layer.sizes.experts, wave_capacity(layer.sizes));
}

}  // namespace

Index workspace_floats(const Sizes& sizes, int threads) {
  return threads * kThreadFloats + wave_capacity(sizes) * floats_per_row(sizes);
}

void experts_forward(const Layer& layer, Matrix output, const Machine& machine) {
  for (const Wave& wave : waves(layer)) WavePass(layer, wave, machine).forward(output);
}

void experts_backward(const Layer& layer, Matrix d_output, Matrix d_input, float* d_probs,
                      const Weights& d_weights, const Machine& machine) {
  for (const Wave& wave : waves(layer)) {
    WavePass(layer, wave, machine).backward(d_output, d_input, d_probs, d_weights);
  }
}

}  // namespace megatron
