"""What `--moe-kernel` can name, and which of those may run.

`auto` takes only code that has been seen right on the kind of device at hand. Everything else has to be asked
for, and is first compared with the reference.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from megatron.core._errors import UserError
from megatron.core._kernels._agreement import ExpertCase, aside, ids_for, require_agreement
from megatron.core._kernels._experts_types import Backend
from megatron.core._kernels.activation import Activation

# A back end is a class that runs the layer, then the class of its `Gemms` if it takes any. They are imported
# on first use, from this package. `TorchExperts` has torch's operations between the products, `TritonExperts`
# our kernels. A module that needs a missing package calls `require`, whose error becomes the reason.
_TORCH, _TRITON = "_experts_torch:TorchExperts", "_triton.experts:TritonExperts"
_BACKENDS: dict[str, tuple[str, ...]] = {
    "cpp": ("_cpp:CppExperts",),
    "torch": (_TORCH, "_experts_torch:LoopGemms"),
    "grouped_mm": (_TORCH, "_experts_torch:GroupedMmGemms"),
    "triton_grouped_mm": (_TRITON, "_experts_torch:GroupedMmGemms"),
    "triton": (_TRITON, "_triton.gemms:TritonGemms"),
    "triton_fused": ("_triton.experts:FusedExperts", "_triton.gemms:TritonGemms"),
    "cuda": (_TORCH, "_experts_cuda:CudaGemms"),
    "triton_cuda": (_TRITON, "_experts_cuda:CudaGemms"),
    "grouped_gemm": (_TORCH, "_adapters.grouped_gemm:GroupedGemmGemms"),
    "transformer_engine": (_TORCH, "_adapters.transformer_engine:TransformerEngineGemms"),
}
BACKENDS = ("auto", *_BACKENDS)
_TRUSTED = "cpp", "grouped_mm", "torch"
_CHECKED_WIDTH = 384


@cache
def load_backend(name: str) -> Backend:
    runner, *gemms = (resolve_name(f"{__package__}.{path}") for path in _BACKENDS[name])
    return runner(*(kind() for kind in gemms))


def unsuitable(
    name: str, device: torch.device, dtype: torch.dtype, activation: Activation, hidden: int, ffn: int
) -> str | None:
    """Why the back end cannot run such a layer here, or None if it can."""
    try:
        return load_backend(name).unsuitable(device, dtype, activation, hidden, ffn)
    except UserError as error:
        return str(error)


def choose_backend(
    requested: str, device: torch.device, dtype: torch.dtype, activation: Activation, hidden: int, ffn: int
) -> str:
    """The back end that will run. `ffn` is the width after the activation, on this rank."""
    if requested not in BACKENDS:
        raise UserError(f"--moe-kernel {requested} is unknown; choose from {', '.join(BACKENDS)}.")
    tuned = "cpp" if device.type == "cpu" else "grouped_mm"
    name = tuned if requested == "auto" else requested
    reason = unsuitable(name, device, dtype, activation, hidden, ffn)
    if reason is None:
        return name
    if requested == "auto":
        return "torch"
    raise _refusal(requested, reason)


@cache
def check_experts(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    activation: Activation,
    hidden: int,
    ffn: int,
    bias: bool,
) -> None:
    """Stop the run unless the back end is right on empty, single-row and ragged groups."""
    if name not in _TRUSTED:
        with aside(device):
            shape = 5, min(hidden, _CHECKED_WIDTH), min(ffn, _CHECKED_WIDTH)
            case = ExpertCase.make(ids_for([0, 131, 1, 0, 20], 2, device), shape, activation, dtype, bias)
            require_agreement(name, case.run(load_backend(name)), case.expected(), dtype)


def uses_triton(backend: str) -> bool:
    return backend != "auto" and _BACKENDS[backend][0].startswith("_triton")


def triton_kernel(backend: str, operation: str, x: Tensor) -> Callable[..., Any] | None:
    """Dropout, RoPE, Sinkhorn and the loss's softmax run in Triton with every back end that uses Triton."""
    return _checked_kernel(backend, operation, x.device, x.dtype) if uses_triton(backend) else None


@cache
def _checked_kernel(
    backend: str, operation: str, device: torch.device, dtype: torch.dtype
) -> Callable[..., Any]:
    try:
        reason = import_module(f"{__package__}._triton").unsuitable(device, dtype)
    except UserError as error:
        reason = str(error)
    if reason:
        raise _refusal(backend, f"for {operation}, {reason}")
    kernel, compare = import_module(f"{__package__}._triton.operations").OPERATIONS[operation]
    with aside(device):
        results, expected = compare(device, dtype)
        require_agreement(backend, results, expected, dtype)
    return kernel


def _refusal(backend: str, reason: str) -> UserError:
    return UserError(
        f"--moe-kernel {backend} cannot be used: {reason}. --moe-kernel auto picks one that can."
    )
