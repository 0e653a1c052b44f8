"""The back ends of the routed experts, which `--moe-kernel` can name."""

from functools import cache
from pkgutil import resolve_name

from megatron.core._kernels._experts_types import Backend

# A back end is a class that runs the layer, then the class of its `Gemms` if it takes any. They are imported
# on first use, from this package. `TorchExperts` has torch's operations between the products, `TritonExperts`
# our kernels. A module that needs a missing package calls `require`, whose error becomes the reason.
_TORCH, _TRITON = "_experts_torch:TorchExperts", "_triton.experts:TritonExperts"
_BACKENDS: dict[str, tuple[str, ...]] = {
    "cpp": ("_cpp:CppExperts",),
    "torch": (_TORCH, "_experts_torch:LoopGemms"),
    "grouped_mm": (_TORCH, "_experts_torch:GroupedMmGemms"),
    "triton_grouped_mm": (_TRITON, "_triton.gemms:MixedGemms"),
    "triton": (_TRITON, "_triton.gemms:TritonGemms"),
    "triton_fused": ("_triton.experts:FusedExperts", "_triton.gemms:TritonGemms"),
    "cuda": (_TORCH, "_experts_cuda:CudaGemms"),
    "triton_cuda": (_TRITON, "_experts_cuda:CudaGemms"),
    "grouped_gemm": (_TORCH, "_adapters.grouped_gemm:GroupedGemmGemms"),
    "transformer_engine": (_TORCH, "_adapters.transformer_engine:TransformerEngineGemms"),
}
BACKENDS = ("auto", *_BACKENDS)


@cache
def load_backend(name: str) -> Backend:
    runner, *gemms = (resolve_name(f"{__package__}.{path}") for path in _BACKENDS[name])
    return runner(*(kind() for kind in gemms))
