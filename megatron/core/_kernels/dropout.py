"""Dropout whose mask is a function of a key and of each element's global coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._base import rng
from megatron.core._kernels import _cpp
from megatron.core._kernels._operator import operator
from megatron.core._kernels._optional import triton_kernels


@dataclass  # Torch 2.11 cannot compile the call of a frozen one.
class Dropout:
    probability: float
    key: int | Tensor
    """A tensor is a scalar on the host."""
    coordinates: Sequence[Tensor]
    """Together they broadcast to the shape of the input. The last alone varies along its last dimension."""
    origin: tuple[int, ...] = ()
    """Tells this block of elements from all others, for a fused kernel that draws its own mask."""

    def __call__(self, x: Tensor, kernel: str = "cpp") -> Tensor:
        if kernel == "triton" and x.numel() > 0:
            of_rows = torch.stack([c.expand(*x.shape[:-1], 1) for c in self.coordinates[:-1]])
            of_columns = self.coordinates[-1].expand(x.shape[-1])
        elif kernel == "cpp" and _cpp.takes(x):
            of_rows, of_columns = rng.addends(x.shape, self.key, *self.coordinates)
        else:
            return self.reference(x)
        key = torch.as_tensor(self.key, device="cpu")
        return _Drop.apply(x, of_rows, of_columns, kernel, self.probability, key)

    def reference(self, x: Tensor) -> Tensor:
        dropped = rng.bernoulli(self.probability, self.key, *self.coordinates)
        return x.masked_fill(dropped, 0) / (1 - self.probability)


class _Drop(torch.autograd.Function):
    """Backward hashes again, so no mask is stored."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, of_rows: Tensor, of_columns: Tensor, kernel: str, probability: float, key: Tensor
    ) -> Tensor:
        ctx.of_rows, ctx.of_columns = of_rows, of_columns  # Not saved, so that recomputation stops sooner.
        ctx.kernel, ctx.probability, ctx.key = kernel, probability, key
        return _dropout(x, of_rows, of_columns, kernel, probability, key)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        d_x = _dropout(grad, ctx.of_rows, ctx.of_columns, ctx.kernel, ctx.probability, ctx.key)
        return d_x, None, None, None, None, None


@operator(lambda x, *_: x.new_empty(x.shape))
def _dropout(
    x: Tensor, of_rows: Tensor, of_columns: Tensor, kernel: str, probability: float, key: Tensor
) -> Tensor:
    of_rows, of_columns = of_rows.contiguous(), of_columns.contiguous()
    if kernel == "triton":
        return triton_kernels("dropout").drop(x, of_rows, of_columns, probability, int(key))
    result = x.new_empty(x.shape)
    width = x.shape[-1]
    mask = of_rows, of_columns, rng.threshold(probability), 1 - probability
    _cpp.run("dropout", mask, _cpp.rows(x.contiguous()), _cpp.rows(result), x.numel() // width, width)
    return result
