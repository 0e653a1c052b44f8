// From the experts' row offsets to one matrix product per expert. Plain C++, so that tests run it on a CPU.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define MEGATRON_HOST_DEVICE __host__ __device__
#else
#define MEGATRON_HOST_DEVICE
#endif

namespace megatron {

// The three products of the layer y = x W', with x [rows, in], y [rows, out] and W [experts, out, in].
enum class Product {
  forward,      // d = y,   a = x,  b = W
  input_grad,   // d = dx,  a = dy, b = W
  weight_grad,  // d += dW, a = dy, b = x
};

// Everything is contiguous and bf16, except that dW is fp32.
struct Operands {
  std::uintptr_t a, b, d;
  const int32_t* ends;  // One past each expert's last row.
  int32_t experts, rows, out, in;
};

// Element (i, k) of an operand is at i * stride + k if the operand is k-major, else at k * stride + i.
// Either way the experts' ragged dimension is the strided one, so any number of rows keeps TMA's alignment.
MEGATRON_HOST_DEVICE constexpr bool a_is_k_major(Product p) { return p != Product::weight_grad; }
MEGATRON_HOST_DEVICE constexpr bool b_is_k_major(Product p) { return p == Product::forward; }
MEGATRON_HOST_DEVICE constexpr bool accumulates(Product p) { return p == Product::weight_grad; }

// d[i, j] = sum over k of a(i, k) b(j, k), with d row-major. Strides count elements.
struct Group {
  int32_t m, n, k;
  std::uintptr_t a, b, d;
  int64_t a_stride, b_stride, d_stride;
};

MEGATRON_HOST_DEVICE inline int32_t clamp(int32_t value, int32_t low, int32_t high) {
  return value < low ? low : value > high ? high : value;
}

MEGATRON_HOST_DEVICE inline Group group(Product product, const Operands& o, int32_t expert) {
  constexpr int64_t kBf16 = 2, kFp32 = 4;
  // The host never sees the offsets, so wrong ones are kept inside the tensors here.
  const int32_t first = expert == 0 ? 0 : clamp(o.ends[expert - 1], 0, o.rows);
  const int32_t count = clamp(o.ends[expert], first, o.rows) - first;
  const int64_t x = int64_t{first} * o.in, y = int64_t{first} * o.out, w = int64_t{expert} * o.out * o.in;
  if (product == Product::forward) {
    return {count, o.out, o.in, o.a + x * kBf16, o.b + w * kBf16, o.d + y * kBf16, o.in, o.in, o.out};
  }
  if (product == Product::input_grad) {
    return {count, o.in, o.out, o.a + y * kBf16, o.b + w * kBf16, o.d + x * kBf16, o.out, o.in, o.in};
  }
  // With k = 0 CUTLASS would still visit every tile, through a TMA descriptor of extent 0. With m = 0 its
  // scheduler skips the group, and that is also the right sum: nothing is added.
  const int32_t m = count == 0 ? 0 : o.out;
  return {m, o.in, count, o.a + y * kBf16, o.b + x * kBf16, o.d + w * kFp32, o.out, o.in, o.in};
}

// Tiles are visited along the shorter side of a typical group's d, so that one operand stays in L2.
inline bool visits_along_n(Product product, const Operands& o) {
  if (product == Product::weight_grad) return o.in < o.out;
  return (product == Product::forward ? o.out : o.in) < o.rows / o.experts;
}

}  // namespace megatron
