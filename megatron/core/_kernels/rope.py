"""The rotation of rotary position embeddings."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._kernels import _cpp
from megatron.core._kernels.backends import triton_kernel


def rotate(x: Tensor, angles: Tensor, interleaved: bool, gain: float = 1.0, backend: str = "auto") -> Tensor:
    """Turn the first n channels of `x` [s, b, heads, d] in pairs by `angles` [s, 1, 1, n].

    Pair i is channels (2i, 2i + 1) if `interleaved`, else (i, i + n/2). Both have the same angle.
    `gain` multiplies the turned channels.
    """
    if not angles.requires_grad and (kernel := triton_kernel(backend, "RoPE", x)):
        return kernel(x, angles, interleaved, gain)
    width = angles.shape[-1]
    fits = x.ndim == 4 and angles.shape == (len(x), 1, 1, width) and width <= x.shape[3] and width % 2 == 0
    if fits and not angles.requires_grad and _cpp.takes(x) and _cpp.takes(angles):
        return _CppRotation.apply(x, angles.float(), interleaved, gain)
    return reference_rotate(x, angles, interleaved, gain)


def reference_rotate(x: Tensor, angles: Tensor, interleaved: bool, gain: float) -> Tensor:
    width = angles.shape[-1]
    if width < x.shape[-1]:
        turned, rest = x.split([width, x.shape[-1] - width], dim=-1)
        return torch.cat([reference_rotate(turned, angles, interleaved, gain), rest], dim=-1)
    angles = angles[..., ::2] if interleaved else angles[..., : width // 2]
    cos, sin = (gain * angles.cos()).to(x.dtype), (gain * angles.sin()).to(x.dtype)
    pair_dim = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_dim)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], dim=pair_dim).flatten(-2)


class _CppRotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Tensor, interleaved: bool, gain: float) -> Tensor:
        ctx.save_for_backward(angles)
        ctx.interleaved, ctx.gain = interleaved, gain
        return _turn(x, angles, interleaved, gain, backwards=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (angles,) = ctx.saved_tensors
        return _turn(grad, angles, ctx.interleaved, ctx.gain, backwards=True), None, None, None


def _turn(x: Tensor, angles: Tensor, interleaved: bool, gain: float, backwards: bool) -> Tensor:
    result = x.new_empty(x.shape)
    rotation = angles.contiguous(), angles.shape[-1] // 2, interleaved, gain, backwards
    tensors = _cpp.strided(_cpp.with_contiguous_rows(x)), _cpp.strided(result)
    _cpp.run("rotate", rotation, *tensors, *x.shape, workspace=_cpp.workspace_for("rotate", x.shape[3]))
    return result
