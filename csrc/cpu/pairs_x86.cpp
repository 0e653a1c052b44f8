// The bf16 instructions of x86-64, for pairs.h. They are written as assembly, so the compiler cannot use them
// anywhere else; and GCC's intrinsics for AMX do not declare all the memory that they read.
#include "bfloat16.h"  // First, so that what it shares with other files stays baseline code.

#ifdef MEGATRON_X86_PAIRS
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,fma")
#endif

namespace megatron {
namespace {
constexpr int kLanes = 16;
#include "simd.h"

INLINE void add_pairs(Floats& sum, Words x, Words y) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
}

struct alignas(64) TileShapes {
  std::uint8_t palette = 1, first_row = 0, reserved[14] = {};
  std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr TileShapes kTileShapes;
static_assert(sizeof kTileShapes == 64);

// Torch's own products use the registers of the same threads, so nothing is assumed or left behind.
struct Tiles {
  Tiles() { asm volatile("ldtilecfg %0" : : "m"(kTileShapes)); }
  ~Tiles() { asm volatile("tilerelease"); }

  template <int Tile>
  INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
  }

  template <int Tile>
  INLINE void load(const float* source, Index stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(source), "r"(stride), "i"(Tile) : "memory");
  }

  template <int Tile>
  INLINE void store(float* target, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(target), "r"(stride), "i"(Tile) : "memory");
  }

  template <int C, int A, int B>
  INLINE void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
  }
};

#include "pairs.h"
}  // namespace

const Gemm kAmxGemm = paired_gemm<ByTiles>, kAvx512Bf16Gemm = paired_gemm<ByVectors>;
}  // namespace megatron

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
