// The single-threaded building blocks. They are compiled once per instruction set (isa_*.cpp) and reached
// through a table, so everything else is ordinary portable code.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

namespace megatron {

using Index = std::int64_t;

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// How numbers are stored; arithmetic is always fp32. Python passes enums by position.
enum class Dtype { float32, bfloat16, float16 };

inline Index item_size(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

enum class Function { gelu, gelu_tanh, silu, relu, squared_relu, quick_gelu };

// With a gate: function(min(gate, limit)) * (clamp(up, -limit, limit) + offset).
struct Activation {
  Function function;
  float offset, limit;  // The limit is infinite if there is none, as it always is without a gate.
};

// A row-major matrix that someone else owns.
struct Matrix {
  char* data = nullptr;
  Dtype dtype = Dtype::float32;
  Index stride = 0;
  const Index* gather = nullptr;  // If set, row r is row gather[r] of the data.

  explicit operator bool() const { return data != nullptr; }
  Index item_size() const { return megatron::item_size(dtype); }
  char* at(Index row, Index column = 0) const {
    return data + ((gather ? gather[row] : row) * stride + column) * item_size();
  }
  float* floats(Index row, Index column = 0) const { return reinterpret_cast<float*>(at(row, column)); }
  // The part of the matrix that has this element in its top left corner.
  Matrix from(Index row, Index column = 0) const {
    if (gather) return {data + column * item_size(), dtype, stride, gather + row};
    return {at(row, column), dtype, stride};
  }
  Matrix gathered(const Index* rows) const { return {data, dtype, stride, rows}; }
};

inline Matrix float_matrix(float* data, Index stride) {
  return {reinterpret_cast<char*>(data), Dtype::float32, stride};
}

// A tensor of four dimensions, the last of them contiguous.
struct Heads {
  char* data;
  Dtype dtype;
  Index strides[3];

  Matrix of(Index i, Index j) const {
    return Matrix{data, dtype, strides[2]}.from(0, i * strides[0] + j * strides[1]);
  }
};

enum class Form {
  nn,  // C = A B,   A [m, k], B [k, n]
  nt,  // C = A B',  A [m, k], B [n, k]
  tn,  // C = A' B,  A [k, m], B [k, n]: a weight's gradient
};

struct Product {
  Form form;
  Matrix a, b, c;           // c is fp32.
  Index m, n, k;            // All positive.
  bool accumulate = false;  // C += instead.

  // The product that gives one rectangle of C.
  Product part(Index row, Index column, Index rows, Index columns) const {
    return {form,
            form == Form::tn ? a.from(0, row) : a.from(row),
            form == Form::nt ? b.from(column) : b.from(0, column),
            c.from(row, column),
            rows,
            columns,
            k,
            accumulate};
  }
};

// Work on rows of a product's result, done while they are in the nearest cache.
struct Epilogue {
  virtual void finish(Index first, Index end) const = 0;

  // Other matrices of the result's shape that it touches. They are prefetched during the product.
  Matrix operands[4];
  int operand_count = 0;
};

// The largest C that one `gemm` call takes, and how much of k it packs at once. The packed B then fits an
// L2 cache. Each is a multiple of every instruction set's register tile.
constexpr Index kTileRows = 768;
constexpr Index kTileColumns = 256;
constexpr Index kDepth = 256;
constexpr Index kWidestPanel = 64;
constexpr Index kBand = 48;  // Rows of a transposed A that are packed at once.
constexpr Index kGemmScratch = (kTileColumns + kBand + 48) * kDepth;  // In floats.

// Element (r, c) is dropped if the hash of rows[r] + columns[c] is below the threshold.
struct Dropout {
  const Index *rows, *columns;  // Null for no dropout.
  Index threshold;
  float kept;  // The share of elements that stay.
};

struct Rotation {
  const float* angles;  // [positions, 2 pairs]: each pair's angle, in the places of both its channels.
  Index pairs;
  bool interleaved;
  float gain;
  bool backwards;
};

struct Attention {
  static constexpr Index kKeys = 96, kMostQueries = 64;  // In a block of scores.

  Index batch, heads, queries, key_size, groups, keys, value_size;
  Index parts;                      // Tasks that share the queries of one key head.
  float scale;                      // Positive.
  Heads query, key, value, output;  // [batch, heads or groups, queries or keys, size]
  // [batch, heads, queries], written by forward. A weight is share exp(scale (score - peak)).
  float *peaks, *shares;
  const std::int32_t *firsts, *ends;  // [batch, queries]. A query sees the keys from first to before end,
  Index range_stride;
  const std::uint8_t* hidden;  // except those set here: [batch, keys, queries], or null.
  Index hidden_stride;
  Dropout dropout;
};

struct AttentionGradients {
  Heads output, query;
  Heads key, value;  // With parts x batch samples, for the caller to add up.
};

struct Adam {
  float grad_factor, mean_rate, beta2, square_rate, decay, step_size, root_factor, eps;
  bool clears_grad;  // Otherwise the gradient is left multiplied by its factor.
};

constexpr Index kMostChoices = 32;

struct Kernels {
  const char* name;
  // Each element is summed in an order that depends on the form and k alone, so tiling never changes a
  // result. `next` is the product that this thread will do afterwards; its B is prefetched.
  void (*gemm)(const Product& product, const Product& next, const Epilogue* epilogue, float* scratch);
  // `n` elements as floats: where they lie if they are fp32, otherwise converted into `spare`.
  const float* (*read)(const char* source, Dtype dtype, Index n, float* spare);
  void (*write)(const float* source, Index n, char* target, Dtype dtype);
  // total += scale * source
  void (*add)(float* total, float scale, const char* source, Dtype dtype, Index n);
  float (*dot)(const char* a, const char* b, Dtype dtype, Index n);
  // scaled = scale * activation(gate, up). `up` is null for an ungated activation.
  void (*activate)(Activation a, const float* gate, const float* up, float scale, float* scaled, Index n);
  // `z` holds the gradient of `scaled`, and is replaced by `scaled` itself. Returns the gradient of `scale`.
  float (*activate_backward)(Activation a, const float* gate, const float* up, float scale, float* z,
                             float* d_gate, float* d_up, Index n);
  // Softmax in place; sums[0] is the peak, and sums[1] the sum of exp(x - peak). A row of -inf gives zeros.
  // The row `next` is prefetched.
  void (*softmax)(float* row, const float* next, Index n, float* sums);
  // One task of the forward pass or, given gradients, of the backward pass.
  void (*attend)(const Attention& a, const AttentionGradients* d, Index task, float* scratch);
  // Returns the scale, 1 / rms(x). Backward adds to d_gain, and d_x includes `passing` unless that is null.
  float (*rms_norm)(const char* x, const float* gain, float eps, char* y, Dtype dtype, Index n);
  void (*rms_norm_backward)(const char* x, const float* gain, float scale, const char* d_y,
                            const char* passing, char* d_x, float* d_gain, Dtype dtype, Index n);
  void (*add_pair)(const char* a, const char* b, char* total, Dtype dtype, Index n);  // total = a + b
  // Turns every row by the same cosines and sines, one for each pair. Channels past the pairs are copied.
  void (*rotate)(const Rotation& r, const float* cos, const float* sin, Matrix x, Matrix y, Index rows,
                 Index n);
  void (*dropout)(const Dropout& d, Index row, const char* x, char* y, Dtype dtype, Index n);
  // Uniform in (-1, 1), from the hash of row + columns[i].
  void (*symmetric)(Index row, const Index* columns, double* values, Index n);
  // The places of each row's k largest, in order. Returns false if a tie or a NaN leaves them open.
  bool (*top_k)(Matrix scores, Index rows, Index n, Index k, Index* best);
  float (*sum_of_squares)(const char* x, Dtype dtype, Index n);
  void (*adamw)(const Adam& settings, float* weight, float* grad, float* mean, float* square, Index n);
};

struct Machine {
  const Kernels* kernels;
  int threads;
  float* workspace;  // What it holds on entry does not matter.
};

extern const Kernels kBaseline;
#ifdef __x86_64__
extern const Kernels kAvx2;
extern const Kernels kAvx512;
#endif

}  // namespace megatron
