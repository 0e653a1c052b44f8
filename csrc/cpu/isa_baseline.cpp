// What every CPU of the build's architecture has: SSE2 on x86-64, NEON on Arm.
#include "kernels.h"

namespace megatron {
namespace {
#ifdef __aarch64__
constexpr int kLanes = 4, kStrip = 4, kPanelVectors = 4;
#else
constexpr int kLanes = 4, kStrip = 6, kPanelVectors = 2;
#endif
#include "isa.h"
}  // namespace

const Kernels kBaseline = table("baseline");
}  // namespace megatron
