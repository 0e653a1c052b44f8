#include "bfloat16.h"

#include <map>
#include <optional>
#include <random>
#include <vector>

#ifdef MEGATRON_X86_PAIRS
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace megatron {
namespace {

#if defined(MEGATRON_X86_PAIRS) && defined(__linux__)
// Linux lets a process use the tile registers only once it has asked.
bool may_use_amx() {
  constexpr unsigned kBf16AndTiles = 1u << 22 | 1u << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || (edx & kBf16AndTiles) != kBf16AndTiles)
    return false;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

Gemm runnable_gemm(const std::string& name, [[maybe_unused]] const Kernels& others) {
  if (name == "emulated_amx") return kEmulatedAmxGemm;
  if (name == "emulated_avx512_bf16") return kEmulatedAvx512Bf16Gemm;
#ifdef MEGATRON_X86_PAIRS
  if (&others != &kAvx512) return nullptr;  // Both pack with AVX-512.
  if (name == "avx512_bf16" && __builtin_cpu_supports("avx512bf16")) return kAvx512Bf16Gemm;
#ifdef __linux__
  if (name == "amx" && may_use_amx()) return kAmxGemm;
#endif
#endif
  return nullptr;
}

// Products of small integers are exact in any order, so they must equal those of the fp32 kernel.
bool is_exact(Gemm gemm, const Kernels& reference) {
  constexpr Index kRows = 37, kColumns = 51, kTrialDepth = 301, kSize = kTrialDepth * kColumns;
  std::minstd_rand random;
  std::vector<float> numbers(2 * kSize), scratch(kGemmScratch);
  for (float& number : numbers) number = int(random() % 201) - 100;
  std::vector<char> narrow(2 * numbers.size());
  reference.write(numbers.data(), numbers.size(), narrow.data(), Dtype::bfloat16);
  for (const Form form : {Form::nn, Form::nt, Form::tn}) {
    for (const Dtype dtype : {Dtype::float32, Dtype::bfloat16}) {
      char* data = dtype == Dtype::float32 ? reinterpret_cast<char*>(numbers.data()) : narrow.data();
      const Matrix a{data, dtype, form == Form::tn ? kRows : kTrialDepth};
      const Matrix b{data + kSize * item_size(dtype), dtype, form == Form::nt ? kTrialDepth : kColumns};
      const auto result_of = [&](Gemm multiply) {
        std::vector<float> c(kRows * kColumns);
        const Product product{form, a, b, float_matrix(c.data(), kColumns), kRows, kColumns, kTrialDepth};
        multiply(product, product, nullptr, scratch.data());
        return c;
      };
      if (result_of(gemm) != result_of(reference.gemm)) return false;
    }
  }
  return true;
}

}  // namespace

const Kernels* with_bfloat16_gemm(const std::string& name, const Kernels& others) {
  static std::map<std::string, std::optional<Kernels>> tried;
  const auto [entry, is_new] = tried.try_emplace(name);
  std::optional<Kernels>& kernels = entry->second;
  if (is_new) {
    const Gemm gemm = runnable_gemm(name, others);
    if (gemm && is_exact(gemm, others)) kernels.emplace(others).gemm = gemm;
  }
  return kernels ? &*kernels : nullptr;
}

}  // namespace megatron
