#include "operations.h"

#include <cmath>

#include "parallel.h"
#include "schedule.h"

namespace megatron {
namespace {

// body(first, end, worker) for runs of rows that are each worth a task.
template <class Body>
void each_run(const Machine& machine, Index rows, Index row_size, const Body& body) {
  const Index share = ceil_div(Index{1} << 15, std::max<Index>(row_size, 1));
  parallel_for(ceil_div(rows, share), machine.threads, [&](Index task, Index, int worker) {
    body(task * share, std::min(rows, (task + 1) * share), worker);
  });
}

template <class Body>
void each_row(const Machine& machine, Index rows, Index row_size, const Body& body) {
  each_run(machine, rows, row_size, [&](Index row, Index end, int) {
    for (; row < end; ++row) body(row);
  });
}

void attend(const Machine& machine, const Attention& a, const AttentionGradients* gradients) {
  const Index floats = attention_workspace(a.keys, a.key_size, a.value_size, 1);
  parallel_for(a.batch * a.groups * a.parts, machine.threads, [&](Index task, Index, int worker) {
    machine.kernels->attend(a, gradients, task, machine.workspace + worker * floats);
  });
}

void cosines_and_sines(const Rotation& r, Index position, float* cos, float* sin) {
  for (Index pair = 0; pair < r.pairs; ++pair) {
    const float angle = r.angles[2 * position * r.pairs + (r.interleaved ? 2 * pair : pair)];
    cos[pair] = r.gain * std::cos(angle), sin[pair] = (r.backwards ? -r.gain : r.gain) * std::sin(angle);
  }
}

}  // namespace

void multiply(Machine machine, Product product) {
  const std::vector<Tile> tiles = cut_into_tiles({{product.m, product.n, product.k}}, machine.threads);
  const auto part = [&](const Tile& tile) {
    return product.part(tile.row, tile.column, tile.rows, tile.columns);
  };
  parallel_for(tiles.size(), machine.threads, [&](Index index, Index next, int worker) {
    const Kernels& kernels = *machine.kernels;
    float* scratch = machine.workspace + worker * multiply_workspace(1);
    Product p = part(tiles[index]);
    const Matrix result = p.c;
    const bool narrows = result.dtype != Dtype::float32;
    if (narrows) p.c = float_matrix(scratch + kGemmScratch, kTileColumns);
    for (Index row = 0; narrows && p.accumulate && row < p.m; ++row)
      kernels.read(result.at(row), result.dtype, p.n, p.c.floats(row));
    kernels.gemm(p, part(tiles[next]), nullptr, scratch);
    for (Index row = 0; narrows && row < p.m; ++row)
      kernels.write(p.c.floats(row), p.n, result.at(row), result.dtype);
  });
}

Index multiply_workspace(int threads) { return threads * (kGemmScratch + kTileRows * kTileColumns); }

void softmax(Machine machine, Matrix logits, Index rows, Index n, float* sums) {
  const bool in_place = logits.dtype == Dtype::float32;
  each_run(machine, rows, n / 4, [&](Index row, Index end, int worker) {
    for (; row < end; ++row) {
      float* values = in_place ? logits.floats(row) : machine.workspace + worker * n;
      machine.kernels->read(logits.at(row), logits.dtype, n, values);
      const float* next = in_place ? logits.floats(std::min(row + 1, rows - 1)) : values;
      machine.kernels->softmax(values, next, n, sums + 2 * row);
      if (!in_place) machine.kernels->write(values, n, logits.at(row), logits.dtype);
    }
  });
}

void attention(Machine machine, Attention a) { attend(machine, a, nullptr); }

void attention_backward(Machine machine, Attention a, AttentionGradients gradients) {
  attend(machine, a, &gradients);
}

Index attention_workspace(Index keys, Index key_size, Index value_size, int threads) {
  const Index sizes = (ceil_div(key_size, 16) + ceil_div(value_size, 16)) * 16,
              queries = Attention::kMostQueries;
  return threads * (sizes * (2 * keys + 4 * queries) + 2 * Attention::kKeys * queries);
}

void rms_norm(Machine machine, Matrix stream, Matrix branch, Matrix x, Index rows, Index n, const float* gain,
              float eps, Matrix y, float* scales) {
  each_row(machine, rows, n, [&](Index row) {
    if (branch) machine.kernels->add_pair(stream.at(row), branch.at(row), x.at(row), x.dtype, n);
    scales[row] = machine.kernels->rms_norm(x.at(row), gain, eps, y.at(row), x.dtype, n);
  });
}

void rms_norm_backward(Machine machine, Matrix x, Index rows, Index n, const float* gain, const float* scales,
                       Matrix d_y, Matrix passing, Matrix d_x, float* d_gains, Index parts) {
  parallel_for(parts, machine.threads, [&](Index part, Index, int) {
    float* d_gain = d_gains + part * n;
    std::fill_n(d_gain, n, 0.f);
    for (Index row = part * rows / parts; row < (part + 1) * rows / parts; ++row) {
      const char* passed = passing ? passing.at(row) : nullptr;
      machine.kernels->rms_norm_backward(x.at(row), gain, scales[row], d_y.at(row), passed, d_x.at(row),
                                         d_gain, x.dtype, n);
    }
  });
}

void rotate(Machine machine, Rotation rotation, Heads x, Heads y, Index positions, Index batch, Index heads,
            Index n) {
  each_run(machine, positions, batch * heads * n, [&](Index position, Index end, int worker) {
    float *cos = machine.workspace + worker * rotate_workspace(n, 1), *sin = cos + rotation.pairs;
    for (; position < end; ++position) {
      cosines_and_sines(rotation, position, cos, sin);
      for (Index sample = 0; sample < batch; ++sample)
        machine.kernels->rotate(rotation, cos, sin, x.of(position, sample), y.of(position, sample), heads, n);
    }
  });
}

Index rotate_workspace(Index n, int threads) { return threads * (n + 16); }  // No cache line is shared.

void dropout(Machine machine, Dropout dropout, Matrix x, Matrix y, Index rows, Index n) {
  each_row(machine, rows, n,
           [&](Index row) { machine.kernels->dropout(dropout, row, x.at(row), y.at(row), x.dtype, n); });
}

void symmetric(Machine machine, const Index* of_rows, const Index* of_columns, double* values, Index rows,
               Index n) {
  each_row(machine, rows, n,
           [&](Index row) { machine.kernels->symmetric(of_rows[row], of_columns, values + row * n, n); });
}

bool top_k(Machine machine, Matrix scores, Index rows, Index n, Index k, Index* best) {
  std::atomic<bool> certain{k <= kMostChoices};
  each_run(machine, rows, n, [&](Index first, Index end, int) {
    if (certain && !machine.kernels->top_k(scores.from(first), end - first, n, k, best + first * k))
      certain = false;
  });
  return certain;
}

void sum_of_squares(Machine machine, Matrix x, Index n, double* total) {
  constexpr Index kRun = 1 << 14;  // Short enough to sum in fp32.
  std::vector<float> runs(ceil_div(n, kRun));
  each_row(machine, runs.size(), kRun / 8, [&](Index run) {
    runs[run] = machine.kernels->sum_of_squares(x.at(0, run * kRun), x.dtype, std::min(kRun, n - run * kRun));
  });
  *total = std::accumulate(runs.begin(), runs.end(), 0.0);
}

void adamw(Machine machine, Adam settings, float* weight, float* grad, float* mean, float* square, Index n) {
  each_run(machine, n, 1, [&](Index i, Index end, int) {
    machine.kernels->adamw(settings, weight + i, grad + i, mean + i, square + i, end - i);
  });
}

}  // namespace megatron
