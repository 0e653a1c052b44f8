"""A linear layer whose input may be shared by a tensor-parallel group."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._kernels._adapters.fp8 import Fp8Config, Fp8Linear
from megatron.core._kernels._autograd import (
    autocast_input,
    for_autograd,
    gradient_buffer,
    no_autocast,
)
from megatron.core._kernels._operator import no_result, operator
from megatron.core._kernels.product import add_product, affine, product
from megatron.core._parallel import comm, weight_pass


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, group: comm.Group = None, gather_input: bool = False
) -> Tensor:
    """Compute x @ weight' + bias, where each rank of `group` has other rows of `weight`.

    The ranks hold the same `x` or, with `gather_input`, slices of its dim 0; only the slice is saved. The
    input gradient is reduced over `group` while the weight gradient is computed, into `main_grad` if any.
    """
    return _Linear.apply(autocast_input(x), weight, bias, group, gather_input)


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Compute x @ weight' + bias in `dtype`, whatever autocast says. It saves no wider copy of `x`."""
    return _WideLinear.apply(x if dtype.itemsize > x.itemsize else x.to(dtype), weight, bias, dtype)


def choose_linear(config: object, shape: Sequence[int]) -> Callable[..., Tensor]:
    """Choose `linear`, or its FP8 form, for one weight. A plain `ModelParallelConfig` has no `fp8`."""
    if getattr(config, "fp8", None):
        return Fp8Linear(cast(Fp8Config, config), shape)
    return linear


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: comm.Group, gather_input: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.weight, ctx.bias, ctx.group, ctx.gather_input = weight, bias, group, gather_input
        whole_x = comm.all_gather(x, group) if gather_input else x
        output = _affine_as(x.dtype, whole_x, weight, bias)
        return output.detach()  # Not a view in autograd's eyes, so callers may modify it in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        whole_x = comm.start_all_gather(x, ctx.group if ctx.gather_input and needs_weight else None)
        rows = grad.reshape(-1, grad.shape[-1])
        d_x = d_weight = None
        if needs_x:
            reduce = comm.start_reduce_scatter if ctx.gather_input else comm.start_all_reduce
            shape = *grad.shape[:-1], x.shape[-1]
            d_x = reduce(product(rows, weight.to(rows.dtype)).view(shape), ctx.group)
        if needs_weight:
            d_weight = gradient_buffer(ctx.weight, adds_later=True)
            weight_pass.add_later(add_product, d_weight, rows.T, whole_x.wait().reshape(-1, x.shape[-1]))
        d_bias = _bias_gradient(ctx.bias, rows) if needs_bias else None
        return None if d_x is None else d_x.wait(), for_autograd(ctx.weight, d_weight), d_bias, None, None


class _WideLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.weight, ctx.bias = weight, bias
        with no_autocast(x):
            return _affine_as(dtype, x, weight, bias).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        rows = grad.reshape(-1, len(weight))
        d_x = d_weight = None
        with no_autocast(x):
            if needs_x:
                d_x = product(rows, weight.to(rows.dtype)).view(x.shape).to(x.dtype)
            if needs_weight:
                d_weight = gradient_buffer(ctx.weight)
                add_product(d_weight, rows.T, x.reshape(-1, x.shape[-1]).to(rows.dtype))
        d_bias = _bias_gradient(ctx.bias, rows) if needs_bias else None
        return d_x, for_autograd(ctx.weight, d_weight), d_bias, None


def _affine_as(dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return affine(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def _bias_gradient(bias: Tensor, rows: Tensor) -> Tensor | None:
    total = gradient_buffer(bias)
    _add_row_sum(total, rows)
    return for_autograd(bias, total)


@operator(no_result, mutates=("total",))
def _add_row_sum(total: Tensor, rows: Tensor) -> None:
    """Add the rows to `total`. A CPU rounds their sum to their dtype, or it would first widen them all."""
    total += rows.sum(0, dtype=None if rows.is_cpu else torch.promote_types(total.dtype, rows.dtype))
