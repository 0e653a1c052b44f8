"""Dropout whose mask is a function of a key and of each element's global coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core import _rng
from megatron.core._kernels import _cpp
from megatron.core._kernels.backends import triton_kernel


@dataclass(frozen=True)
class Dropout:
    probability: float
    key: int
    coordinates: Sequence[Tensor]
    """Together they broadcast to the shape of the input. The last alone varies along its last dimension."""
    origin: tuple[int, ...] = ()
    """Tells this block of elements from all others, for a fused kernel that draws its own mask."""

    def __call__(self, x: Tensor, backend: str = "auto") -> Tensor:
        if kernel := triton_kernel(backend, "dropout", x):
            return kernel(x, self.probability, self.key, self.coordinates)
        return _CppDropout.apply(x, self) if _cpp.takes(x) else self.reference(x)

    def reference(self, x: Tensor) -> Tensor:
        dropped = _rng.bernoulli(self.probability, self.key, *self.coordinates)
        return x.masked_fill(dropped, 0) / (1 - self.probability)

    def for_cpp(self, shape: Sequence[int]) -> tuple:
        addends = _rng.addends(shape, self.key, *self.coordinates)
        return *addends, _rng.threshold(self.probability), 1 - self.probability


class _CppDropout(torch.autograd.Function):
    """Backward hashes again, so no mask is stored."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dropout: Dropout) -> Tensor:
        ctx.mask = dropout.for_cpp(x.shape)
        return _drop(x, ctx.mask)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _drop(grad, ctx.mask), None


def _drop(x: Tensor, mask: tuple) -> Tensor:
    result, width = x.new_empty(x.shape), x.shape[-1]
    _cpp.run("dropout", mask, _cpp.rows(x.contiguous()), _cpp.rows(result), x.numel() // width, width)
    return result
