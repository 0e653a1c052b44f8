// Slow stand-ins for the instructions of pairs_x86.cpp, so that pairs.h can be tested on any CPU. They round
// in the order that Intel's manual gives, and take subnormal numbers for zero, as the instructions do.
#include <cmath>

#include "bfloat16.h"

#pragma GCC diagnostic ignored "-Wpsabi"  // No wide vector leaves this file.

namespace megatron {
namespace {
constexpr int kLanes = 16;
#include "simd.h"

float flushed(float x) { return std::fabs(x) < std::numeric_limits<float>::min() ? 0 : x; }

// Half 0 of a pair is its earlier number.
float half_of(std::uint32_t pair, int half) {
  const std::uint32_t bits = half ? pair & 0xffff0000u : pair << 16;
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return flushed(x);
}

// A product of two bf16 numbers is exact.
float add_half(float sum, std::uint32_t x, std::uint32_t y, int half) {
  return flushed(sum + half_of(x, half) * half_of(y, half));
}

NOINLINE void add_pairs(Floats& sum, const Words& x, const Words& y) {
  for (int i = 0; i < kLanes; ++i) sum[i] = add_half(add_half(sum[i], x[i], y[i], 1), x[i], y[i], 0);
}

class Tiles {
 public:
  template <int Tile>
  void zero() {
    std::memset(words_[Tile], 0, sizeof words_[Tile]);
  }

  template <int Tile>
  void load(const float* source, Index stride) {
    for (int row = 0; row < 16; ++row)
      std::memcpy(words_[Tile][row], reinterpret_cast<const char*>(source) + row * stride, 64);
  }

  template <int Tile>
  void store(float* target, Index stride) {
    for (int row = 0; row < 16; ++row)
      std::memcpy(reinterpret_cast<char*>(target) + row * stride, words_[Tile][row], 64);
  }

  template <int C, int A, int B>
  void add_product() {
    for (int row = 0; row < 16; ++row) add_row(words_[C][row], words_[A][row], words_[B]);
  }

 private:
  using Row = std::uint32_t[16];

  NOINLINE static void add_row(Row& c, const Row& a, const Row* b) {
    float halves[2][16] = {}, sums[16];
    for (int pair = 0; pair < 16; ++pair) {
      for (int half : {0, 1}) {
        for (int i = 0; i < 16; ++i) halves[half][i] = add_half(halves[half][i], a[pair], b[pair][i], half);
      }
    }
    std::memcpy(sums, c, sizeof sums);
    for (int i = 0; i < 16; ++i) sums[i] = flushed(sums[i] + flushed(halves[0][i] + halves[1][i]));
    std::memcpy(c, sums, sizeof sums);
  }

  Row words_[8][16];
};

#include "pairs.h"
}  // namespace

const Gemm kEmulatedAmxGemm = paired_gemm<ByTiles>, kEmulatedAvx512Bf16Gemm = paired_gemm<ByVectors>;
}  // namespace megatron
