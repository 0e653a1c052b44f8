// Kernels whose `gemm` uses a CPU's bf16 instructions, and so rounds its operands to bf16.
#pragma once

#include <string>

#include "kernels.h"

// Older compilers come with assemblers that lack the instructions.
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define MEGATRON_X86_PAIRS
#endif

namespace megatron {

using Gemm = decltype(Kernels::gemm);

extern const Gemm kEmulatedAmxGemm, kEmulatedAvx512Bf16Gemm;
#ifdef MEGATRON_X86_PAIRS
extern const Gemm kAmxGemm, kAvx512Bf16Gemm;
#endif

// `others` with the product of that name: amx or avx512_bf16, or either after "emulated_". Null unless this
// CPU can run it and it gets some trial products exactly right. For one thread at a time.
const Kernels* with_bfloat16_gemm(const std::string& name, const Kernels& others);

}  // namespace megatron
