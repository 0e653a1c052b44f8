// x86-64 with AVX-512: 24 of the 32 registers hold sums.
#include "kernels.h"  // First, so that what it shares with other files stays baseline code.

#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,fma")
#endif

namespace megatron {
namespace {
constexpr int kLanes = 16, kStrip = 6, kPanelVectors = 4;
#include "isa.h"
}  // namespace

const Kernels kAvx512 = table("avx512");
}  // namespace megatron

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
