"""RMSNorm and LayerNorm with the residual sum before them, in one pass each way.

A program holds whole rows. In backward it walks over a fixed share of them and sums their part of the gain's
gradient; a second kernel adds those parts in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.core._kernels._triton.common import between, read, rounded, write

_TILE = 2048
_MOST_PARTS = 512


def widest(has_bias: bool) -> int:
    """A row has to fit in one program's registers, beside the gradients of the gain and of any bias."""
    return 8192 if has_bias else 16384


def _sizes(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    warps = min(max(columns // 512, 8), 32)
    return {"WIDTH": width, "ROWS": max(_TILE // columns, 1), "COLUMNS": columns, "num_warps": warps}


def _matrix(x: Tensor) -> Tensor:
    """Flatten `x` to rows, as a view where there is one, as for the keys inside the QKV output."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def forward(
    x: Tensor,
    branch: Tensor | None,
    total: Tensor,
    gain: Tensor,
    bias: Tensor | None,
    eps: float,
    offset: int,
) -> tuple[Tensor, Tensor]:
    """Return the norm of x + branch, and each row's scale. The sum goes to `total` if there is a branch."""
    rows, sizes = _matrix(x), _sizes(x.shape[-1])
    normed, scales = gain.new_empty(x.shape), x.new_empty(x.shape[:-1], dtype=torch.float32)
    addend = None if branch is None else branch.contiguous()
    sums = None if branch is None else total
    grid = (triton.cdiv(len(rows), sizes["ROWS"]),)
    _normalize[grid](
        rows, addend, sums, gain, bias, normed, scales, len(rows), rows.stride(0), eps, offset, **sizes
    )
    return normed, scales


@triton.jit
def _centered(x, mask, WIDTH: tl.constexpr):
    return tl.where(mask, x - tl.sum(x, 1)[:, None] / WIDTH, 0)


@triton.jit(do_not_specialize=["rows"])
def _normalize(
    inputs, branch, total, gain, bias, normed, scales, rows, stride, eps,
    OFFSET: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
    x = read(inputs + row * stride + column, mask)
    if branch is not None:  # The norm starts from the rounded sum, as it will in backward.
        stored = rounded(x + read(branch + at, mask), total)
        tl.store(total + at, stored, mask)
        x = stored.to(tl.float32)
    if bias is not None:
        x = _centered(x, mask, WIDTH)
    scale = 1 / tl.sqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps)
    result = x * scale * (read(gain + column, column < WIDTH) + OFFSET)
    if bias is not None:
        result += read(bias + column, column < WIDTH)
    write(normed + at, result, mask)
    tl.store(scales + row, scale, row < rows)


def backward(
    x: Tensor,
    scales: Tensor,
    gain: Tensor,
    grad: Tensor,
    passing: Tensor | None,
    d_gain: Tensor,
    d_bias: Tensor | None,
    offset: int,
) -> Tensor:
    """Return the gradient of `x`, plus the one `passing` by the norm. Add to `d_gain` and any `d_bias`."""
    rows, sizes = _matrix(x), _sizes(x.shape[-1])
    parts = min(triton.cdiv(len(rows), sizes["ROWS"]), _MOST_PARTS)
    totals = [d_gain] if d_bias is None else [d_gain, d_bias]
    d_x, shares = x.new_empty(x.shape), scales.new_empty(len(totals), parts, len(gain))
    if passing is not None:
        passing = passing.contiguous()
    centers = d_bias is not None
    _normalize_backward[(parts,)](
        rows, scales, gain, grad.contiguous(), passing, d_x, shares, len(rows), rows.stride(0),
        offset, centers, **sizes,
    )  # fmt: skip
    for total, own in zip(totals, shares, strict=True):
        _add_parts[(triton.cdiv(len(gain), 32),)](own, total, parts, total.stride(0), len(gain), 64, 32)
    return d_x


@triton.jit(do_not_specialize=["rows"])
def _normalize_backward(
    inputs, scales, gain, grad, passing, d_inputs, shares, rows, stride,
    OFFSET: tl.constexpr, CENTERS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    weight = read(gain + column, column < WIDTH) + OFFSET
    d_gain, d_bias = tl.full((ROWS, COLUMNS), 0, tl.float32), tl.full((ROWS, COLUMNS), 0, tl.float32)
    for first in between(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        at, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
        x, upstream = read(inputs + row * stride + column, mask), read(grad + at, mask)
        d_unit = upstream * weight
        if CENTERS:
            x, d_unit = _centered(x, mask, WIDTH), _centered(d_unit, mask, WIDTH)
            d_bias += upstream
        scale = read(scales + row, row < rows)
        unit = x * scale
        d_gain += upstream * unit
        d_x = (d_unit - unit * (tl.sum(d_unit * unit, 1)[:, None] / WIDTH)) * scale
        if passing is not None:
            d_x += read(passing + at, mask)
        write(d_inputs + at, d_x, mask)
    shares += tl.program_id(0) * WIDTH + column
    tl.store(shares, tl.sum(d_gain, 0)[None, :], column < WIDTH)
    if CENTERS:
        tl.store(shares + tl.num_programs(0) * WIDTH, tl.sum(d_bias, 0)[None, :], column < WIDTH)


@triton.jit(do_not_specialize=["parts"])
def _add_parts(shares, total, parts, stride, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for first in between(0, parts, ROWS):
        part = first + tl.arange(0, ROWS)[:, None]
        sums += read(shares + part * WIDTH + column[None, :], (part < parts) & (column[None, :] < WIDTH))
    at = total + column * stride
    write(at, read(at, column < WIDTH) + tl.sum(sums, 0), column < WIDTH)
