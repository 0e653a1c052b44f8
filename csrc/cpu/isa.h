// Compiles the vectorised kernels for one instruction set. The including file has opened an unnamed
// namespace, so that the linker cannot mix up the copies, and defined:
//   kLanes          floats in a vector register
//   kStrip          rows of the GEMM's register tile
//   kPanelVectors   its width in vectors

#include "simd.h"
#include "rows.h"
#include "registers.h"
#include "gemm.h"
#include "hash.h"
#include "layers.h"
#include "attention.h"

constexpr Kernels table(const char* name) {
  // clang-format off
  return {name, gemm, read, write, add, dot, activate, activate_backward, softmax, attend, rms_norm,
          rms_norm_backward, add_pair, rotate, dropout, symmetric, top_k, sum_of_squares, adamw};
  // clang-format on
}
