"""The rotation of rotary position embeddings."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._kernels import _cpp
from megatron.core._kernels._operator import operator
from megatron.core._kernels._optional import triton_kernels


def rotate(x: Tensor, angles: Tensor, interleaved: bool, gain: float = 1.0, kernel: str = "cpp") -> Tensor:
    """Turn the first n channels of `x` [s, b, heads, d] in pairs by `angles` [s, 1, 1, n].

    Pair i is channels (2i, 2i + 1) if `interleaved`, else (i, i + n/2). Both have the same angle.
    `gain` multiplies the turned channels.
    """
    width = angles.shape[-1]
    if width > x.shape[-1] or width % 2:
        raise ValueError(f"{width} of {x.shape[-1]} channels cannot be rotated in pairs")
    if x.ndim == 4 and x.numel() > 0 and not angles.requires_grad:
        if kernel == "triton":
            return _Rotate.apply(x, angles, kernel, interleaved, gain)
        if kernel == "cpp" and angles.shape == (len(x), 1, 1, width) and _cpp.takes(x) and _cpp.takes(angles):
            return _Rotate.apply(x, angles.float(), kernel, interleaved, gain)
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


class _Rotate(torch.autograd.Function):
    """The gradient is the opposite rotation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Tensor, kernel: str, interleaved: bool, gain: float) -> Tensor:
        ctx.save_for_backward(angles)
        ctx.kernel, ctx.interleaved, ctx.gain = kernel, interleaved, gain
        return _rope(x, angles, kernel, interleaved, gain, backwards=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (angles,) = ctx.saved_tensors
        d_x = _rope(grad, angles, ctx.kernel, ctx.interleaved, ctx.gain, backwards=True)
        return d_x, None, None, None, None


@operator(lambda x, *_, **__: x.new_empty(x.shape))
def _rope(x: Tensor, angles: Tensor, kernel: str, interleaved: bool, gain: float, backwards: bool) -> Tensor:
    if kernel == "triton":
        return triton_kernels("rope").turn(x, angles, interleaved, gain, -gain if backwards else gain)
    result = x.new_empty(x.shape)
    rotation = angles.contiguous(), angles.shape[-1] // 2, interleaved, gain, backwards
    source, target = _cpp.strided(_cpp.with_contiguous_rows(x)), _cpp.strided(result)
    workspace = _cpp.workspace_for("rotate", x.shape[3])
    _cpp.run("rotate", rotation, source, target, *x.shape, workspace=workspace)
    return result
