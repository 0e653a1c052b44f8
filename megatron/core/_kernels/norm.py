"""LayerNorm and RMSNorm over the last dimension, computed in the input's dtype."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core import _device
from megatron.core._kernels import _cpp
from megatron.core._kernels._adapters import apex

_MOST_PARTS = 64
"""The gain's gradient is summed in parts. The shape alone sets their number, so threads change no result."""


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, gain.shape, gain.to(x.dtype), bias.to(x.dtype), eps)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    if _cpp.takes(x) and _cpp.takes(gain) and gain.shape == x.shape[-1:]:
        return _CppRmsNorm.apply(x.contiguous(), gain.to(x.dtype), eps)
    return F.rms_norm(x, gain.shape, gain.to(x.dtype), eps)


def choose_norms(kernel: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The two above, or those of the back end that was asked for."""
    return apex.checked_norms(_device.accelerator()) if kernel == "apex" else (layer_norm, rms_norm)


class _CppRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        normed, scales = x.new_empty(x.shape), x.new_empty(x.shape[:-1], dtype=torch.float32)
        inputs = _cpp.rows(x), scales.numel(), len(gain), gain.float().contiguous()
        _cpp.run("rms_norm", *inputs, eps, _cpp.rows(normed), scales)
        ctx.save_for_backward(x, gain, scales)
        return normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, scales = (saved.contiguous() for saved in ctx.saved_tensors)
        parts = min(_MOST_PARTS, -(-scales.numel() // 32))
        d_x, d_gains = x.new_empty(x.shape), scales.new_empty(parts, len(gain))
        inputs = _cpp.rows(x), scales.numel(), len(gain), gain.float(), scales, _cpp.rows(grad.contiguous())
        _cpp.run("rms_norm_backward", *inputs, _cpp.rows(d_x), d_gains, parts)
        return d_x, d_gains.sum(0).to(gain.dtype), None
