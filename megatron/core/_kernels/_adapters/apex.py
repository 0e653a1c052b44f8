"""NVIDIA apex's fused norms and fused Adam."""

from collections.abc import Iterator
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from megatron.core._base import hardware
from megatron.core._base.errors import UserError
from megatron.core._kernels._adapters import load

# The package named apex on PyPI is something else.
_INSTALL = (
    "APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation git+https://github.com/NVIDIA/apex"
)
_CHUNK = 65536  # The elements that one block updates, as in apex's own optimizers.


def load_norms(device: torch.device) -> ModuleType:
    load("fused_layer_norm_cuda", "--norm-kernel apex", _INSTALL, device)  # apex imports without its kernels.
    return load("apex.normalization.fused_layer_norm", "--norm-kernel apex", _INSTALL, device)


def _optimizers(device: torch.device) -> ModuleType:
    return load("amp_C", "--adam-kernel apex", _INSTALL, device)


class _Flags(Protocol):
    norm_kernel: str
    adam_kernel: str


def problems(c: _Flags) -> Iterator[str]:
    """Say why the flags that ask for apex cannot be followed on this machine."""
    for kernel, library in ((c.norm_kernel, load_norms), (c.adam_kernel, _optimizers)):
        try:
            if kernel == "apex":
                library(hardware.accelerator())
        except UserError as error:
            yield f"{error}. Or remove the flag."


def normalize(x: Tensor, gain: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if bias is None:
        return load_norms(x.device).fused_rms_norm_affine(x, gain, gain.shape, eps)
    return load_norms(x.device).fused_layer_norm_affine(x, gain, bias, gain.shape, eps)


def adamw(
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """Run the kernel under `FusedAdam`, which would keep moments of its own."""
    if weights[0].dtype != torch.float32:
        raise UserError(f"--adam-kernel apex computes in fp32, not {weights[0].dtype}; remove the flag.")
    skip = weights[0].new_zeros(1, dtype=torch.int32)
    beta1, beta2 = betas
    decoupled_decay = bias_correction = 1
    _optimizers(skip.device).multi_tensor_adam(
        _CHUNK,
        skip,
        [grads, weights, means, squares],
        lr,
        beta1,
        beta2,
        eps,
        step,
        decoupled_decay,
        bias_correction,
        weight_decay,
    )
