"""LayerNorm and RMSNorm over the last dimension, with the residual sum that comes before them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._kernels import _cpp
from megatron.core._kernels._adapters import apex
from megatron.core._kernels._autograd import for_autograd, gradient_buffer
from megatron.core._kernels._operator import add_back, operator, stand_in
from megatron.core._kernels._optional import triton_kernels

_MOST_PARTS = 64
"""The gain's gradient is summed in parts. The shape alone sets their number, so threads change no result."""


class NormWeights(NamedTuple):
    gain: Tensor
    bias: Tensor | None
    """LayerNorm has one, and RMSNorm none."""
    eps: float
    zero_centered: bool = False
    """Whether the factor is 1 + gain."""


def normalize(x: Tensor, weights: NormWeights, kernel: str = "cpp") -> Tensor:
    """Return the norm of `x`, in the dtype of the gain."""
    _, normed = add_and_normalize(x, None, weights, kernel)
    return normed


def add_and_normalize(
    stream: Tensor, branch: Tensor | None, weights: NormWeights, kernel: str = "cpp"
) -> tuple[Tensor, Tensor]:
    """Return `stream + branch` and its norm. Going on with this sum spares backward an addition too."""
    gain, bias, eps, zero_centered = weights
    if branch is not None and (branch.dtype, branch.shape) != (stream.dtype, stream.shape):
        stream, branch = stream + branch, None
    fits = stream.numel() > 0 and gain.shape == stream.shape[-1:]
    if kernel == "triton" and fits:
        return _TritonNorm.apply(stream, branch, gain, bias, eps, zero_centered)
    factor = (gain + 1 if zero_centered else gain).to(stream.dtype)
    terms = (stream,) if branch is None else (stream, branch)
    if kernel == "cpp" and bias is None and fits and _cpp.takes(*terms, factor):
        x, normed = _CppRmsNorm.apply(stream.contiguous(), branch, factor, eps)
        return x, normed.to(gain.dtype)
    x = stream if branch is None else stream + branch
    if kernel == "apex":
        normed = apex.normalize(x, factor, None if bias is None else bias.to(x.dtype), eps)
    elif bias is not None:
        normed = F.layer_norm(x, gain.shape, factor, bias.to(x.dtype), eps)
    else:
        normed = F.rms_norm(x, gain.shape, factor, eps)
    return x, normed.to(gain.dtype)


class _TritonNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor,
        branch: Tensor | None,
        gain: Tensor,
        bias: Tensor | None,
        eps: float,
        zero_centered: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.zero_centered = zero_centered
        total, normed, scales = _triton_norm(stream, branch, gain, bias, eps, zero_centered)
        x = stream if branch is None else total
        ctx.save_for_backward(x, gain, scales)
        ctx.gain, ctx.bias, ctx.has_branch = gain, bias, branch is not None
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return x.detach(), normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, passing: Tensor | None, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        x, gain, scales = ctx.saved_tensors
        d_x, d_gain, d_bias = passing, None, None
        if grad is not None:
            d_gain = gradient_buffer(ctx.gain)
            d_bias = None if ctx.bias is None else gradient_buffer(ctx.bias)
            for_bias = stand_in(d_bias)
            d_x = _triton_norm_backward(x, scales, gain, grad, passing, d_gain, for_bias, ctx.zero_centered)
            add_back(d_bias, for_bias)
        d_branch = d_x if ctx.has_branch else None
        return d_x, d_branch, for_autograd(ctx.gain, d_gain), for_autograd(ctx.bias, d_bias), None, None


def _new_total(x: Tensor, branch: Tensor | None) -> Tensor:
    return x.new_empty(0 if branch is None else x.shape)


def _new_scales(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=torch.float32)


@operator(lambda x, branch, gain, *_: (_new_total(x, branch), gain.new_empty(x.shape), _new_scales(x)))
def _triton_norm(
    x: Tensor, branch: Tensor | None, gain: Tensor, bias: Tensor | None, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    total = _new_total(x, branch)
    if bias is not None:
        bias = bias.contiguous()
    kernels = triton_kernels("norm")
    normed, scales = kernels.forward(x, branch, total, gain.contiguous(), bias, eps, int(zero_centered))
    return total, normed, scales


@operator(lambda x, *_: x.new_empty(x.shape), mutates=("d_gain", "d_bias"))
def _triton_norm_backward(
    x: Tensor,
    scales: Tensor,
    gain: Tensor,
    grad: Tensor,
    passing: Tensor | None,
    d_gain: Tensor,
    d_bias: Tensor | None,
    zero_centered: bool,
) -> Tensor:
    kernels = triton_kernels("norm")
    return kernels.backward(x, scales, gain.contiguous(), grad, passing, d_gain, d_bias, int(zero_centered))


class _CppRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stream: Tensor, branch: Tensor | None, gain: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total, normed, scales = _cpp_rms_norm(stream, branch, gain, eps)
        x = stream if branch is None else total
        ctx.save_for_backward(x, gain, scales)
        ctx.has_branch = branch is not None
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return x.detach(), normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, passing: Tensor | None, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        x, gain, scales = ctx.saved_tensors
        d_x, d_gain = passing, None
        if grad is not None:
            d_x, d_gain = _cpp_rms_norm_backward(x, gain, scales, grad, passing)
        d_branch = d_x if ctx.has_branch else None
        return d_x, d_branch, d_gain, None


@operator(lambda x, branch, *_: (_new_total(x, branch), x.new_empty(x.shape), _new_scales(x)))
def _cpp_rms_norm(
    stream: Tensor, branch: Tensor | None, gain: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    total, normed, scales = _new_total(stream, branch), stream.new_empty(stream.shape), _new_scales(stream)
    stream, gain = stream.contiguous(), gain.float().contiguous()
    _cpp.run(
        "rms_norm",
        _cpp.rows(stream),
        _cpp.rows(None if branch is None else branch.contiguous()),
        _cpp.rows(stream if branch is None else total),
        scales.numel(),
        len(gain),
        gain,
        eps,
        _cpp.rows(normed),
        scales,
    )
    return total, normed, scales


@operator(lambda x, gain, *_: (x.new_empty(x.shape), gain.new_empty(gain.shape)))
def _cpp_rms_norm_backward(
    x: Tensor, gain: Tensor, scales: Tensor, grad: Tensor, passing: Tensor | None
) -> tuple[Tensor, Tensor]:
    x, gain, scales, grad = (tensor.contiguous() for tensor in (x, gain, scales, grad))
    parts = min(_MOST_PARTS, -(-scales.numel() // 32))
    d_x, d_gains = x.new_empty(x.shape), scales.new_empty(parts, len(gain))
    _cpp.run(
        "rms_norm_backward",
        _cpp.rows(x),
        scales.numel(),
        len(gain),
        gain.float(),
        scales,
        _cpp.rows(grad),
        _cpp.rows(None if passing is None else passing.contiguous()),
        _cpp.rows(d_x),
        d_gains,
        parts,
    )
    return d_x, d_gains.sum(0).to(gain.dtype)
