"""A dense MLP's activation, in one pass each way."""

import triton
import triton.language as tl
from torch import Tensor

from megatron.core._kernels._triton.common import activate, keywords_of, read, up_factor, up_gradient, write
from megatron.core._kernels._triton.rows import own_tile, row_tiles
from megatron.core._kernels.activation import Activation, output_width


def value(pre: Tensor, activation: Activation) -> Tensor:
    ffn = output_width(pre.shape[-1], activation.gated)
    result = pre.new_empty(*pre.shape[:-1], ffn)
    rows = pre.shape[:-1].numel()
    grid, tile = row_tiles(rows, ffn)
    _value[grid](pre, result, rows, ffn, **keywords_of(activation), **tile)
    return result


@triton.jit(do_not_specialize=["rows"])
def _value(
    pre, result, rows, FFN: tl.constexpr,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, offset, limit, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, _, mask = own_tile(rows, FFN, ROWS, COLUMNS)
    at = pre + row * (FFN + FFN * GATED) + column
    active, _ = activate(read(at, mask), limit, FUNCTION)
    if GATED:
        active *= up_factor(read(at + FFN, mask), offset, limit)
    write(result + row * FFN + column, active, mask)


def gradient(pre: Tensor, grad: Tensor, activation: Activation) -> Tensor:
    d_pre = pre.new_empty(pre.shape)
    rows, ffn = grad.shape[:-1].numel(), grad.shape[-1]
    grid, tile = row_tiles(rows, ffn)
    _gradient[grid](pre, grad, d_pre, rows, ffn, **keywords_of(activation), **tile)
    return d_pre


@triton.jit(do_not_specialize=["rows"])
def _gradient(
    pre, grad, d_pre, rows, FFN: tl.constexpr,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, offset, limit, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, _, mask = own_tile(rows, FFN, ROWS, COLUMNS)
    at, upstream = row * (FFN + FFN * GATED) + column, read(grad + row * FFN + column, mask)
    active, slope = activate(read(pre + at, mask), limit, FUNCTION)
    if GATED:
        up = read(pre + at + FFN, mask)
        write(d_pre + at + FFN, up_gradient(upstream * active, up, limit), mask)
        slope *= up_factor(up, offset, limit)
    write(d_pre + at, upstream * slope, mask)
