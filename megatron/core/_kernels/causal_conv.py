"""A short causal convolution of each channel along the sequence, and the SiLU that follows it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable


def causal_conv_silu(x: Tensor, weight: Tensor, places: Tensor | None = None) -> Tensor:
    """Convolve `x` [s, b, channels] with `weight` [channels, taps], whose last tap is on the token itself.

    `places` [s, b or 1] counts from 0 in each document. No tap reaches into an earlier one.
    """
    return F.silu(_CausalConv.apply(x, weight, places))


class _CausalConv(torch.autograd.Function):
    """Sums shifted views, in at least fp32. `conv1d` would need transposes, and knows no documents."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, places: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, places)
        wide = _widened(x)
        taps = _by_distance(weight, wide.dtype)
        total = wide * taps[0]
        for distance in range(1, min(len(taps), len(x))):
            total[distance:].addcmul_(_within_documents(wide[:-distance], distance, places), taps[distance])
        return total.to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, places = ctx.saved_tensors
        wide, grad = _widened(x), _widened(grad)
        taps = _by_distance(weight, wide.dtype)
        d_x, d_taps = grad * taps[0], torch.zeros_like(taps)
        d_taps[0] = (grad * wide).sum((0, 1))
        for distance in range(1, min(len(taps), len(x))):
            later = _within_documents(grad[distance:], distance, places)
            d_x[:-distance].addcmul_(later, taps[distance])
            d_taps[distance] = (later * wide[:-distance]).sum((0, 1))
        return d_x.to(x.dtype), d_taps.flip(0).T.to(weight.dtype), None


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _by_distance(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.T.flip(0).to(dtype).contiguous()


def _within_documents(pairs: Tensor, distance: int, places: Tensor | None) -> Tensor:
    """Row i of `pairs` belongs to the tokens i and i + `distance`. Make it 0 if their documents differ."""
    return pairs if places is None else pairs * (places[distance:, :, None] >= distance).to(pairs.dtype)
