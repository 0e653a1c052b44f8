// x86-64 with AVX2 and FMA: 12 of the 16 registers hold sums.
#include "kernels.h"  // First, so that what it shares with other files stays baseline code.

#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

namespace megatron {
namespace {
constexpr int kLanes = 8, kStrip = 6, kPanelVectors = 2;
#include "isa.h"
}  // namespace

const Kernels kAvx2 = table("avx2");
}  // namespace megatron

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
