"""The memory-bound steps between the experts' GEMMs, each in one pass. Unused rows are not touched."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.core._kernels._experts_torch import Plan
from megatron.core._kernels._triton.common import (
    activate,
    activation_backward,
    keywords_of,
    read,
    up_factor,
    write,
)
from megatron.core._kernels.activation import Activation, output_width

_TILE = 4096


def row_tiles(rows: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    columns = min(triton.next_power_of_2(width), 256)
    grid = triton.cdiv(rows, _TILE // columns), triton.cdiv(width, columns)
    return grid, {"ROWS": _TILE // columns, "COLUMNS": columns, "num_warps": 8}


@triton.jit
def own_tile(rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, row < rows, (row < rows) & (column < width)


def gather(tokens: Tensor, plan: Plan) -> Tensor:
    rows = tokens.new_empty(len(plan.pair), tokens.shape[1])
    grid, tile = row_tiles(*rows.shape)
    _gather[grid](
        tokens, plan.pair, plan.ends, rows, len(plan.ends), plan.row.shape[1], rows.shape[1], **tile
    )
    return rows


@triton.jit
def _gather(
    tokens, pairs, ends, rows,
    EXPERTS: tl.constexpr, TOPK: tl.constexpr, HIDDEN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, used, mask = own_tile(tl.load(ends + EXPERTS - 1), HIDDEN, ROWS, COLUMNS)
    token = (tl.load(pairs + row, used, other=0) // TOPK).to(tl.int64)
    tl.store(rows + row * HIDDEN + column, tl.load(tokens + token * HIDDEN + column, mask), mask)


def act(pre: Tensor, scale: Tensor, activation: Activation, ends: Tensor) -> Tensor:
    scaled = pre.new_empty(len(pre), output_width(pre.shape[1], activation.gated))
    grid, tile = row_tiles(*scaled.shape)
    _act[grid](pre, scale, ends, scaled, len(ends), scaled.shape[1], **keywords_of(activation), **tile)
    return scaled


@triton.jit
def _act(
    pre, scale, ends, scaled,
    EXPERTS: tl.constexpr, FFN: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr, offset, limit,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, used, mask = own_tile(tl.load(ends + EXPERTS - 1), FFN, ROWS, COLUMNS)
    at = pre + row * (FFN + FFN * GATED) + column
    active, _ = activate(read(at, mask), limit, FUNCTION)
    if GATED:
        active *= up_factor(read(at + FFN, mask), offset, limit)
    write(scaled + row * FFN + column, active * read(scale + row, used), mask)


def dact(
    pre: Tensor, scale: Tensor, z: Tensor, activation: Activation, ends: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grid, tile = row_tiles(*z.shape)
    scaled, d_pre = torch.empty_like(z), torch.empty_like(pre)
    shares = scale.new_empty(len(z), grid[1])
    _dact[grid](
        pre, scale, z, ends, scaled, d_pre, shares, len(ends), z.shape[1], **keywords_of(activation), **tile
    )
    return scaled, d_pre, shares.sum(1, keepdim=True)


@triton.jit
def _dact(
    pre, scale, z, ends, scaled, d_pre, shares,
    EXPERTS: tl.constexpr, FFN: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr, offset, limit,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, used, mask = own_tile(tl.load(ends + EXPERTS - 1), FFN, ROWS, COLUMNS)
    z_tile, s = read(z + row * FFN + column, mask), read(scale + row, used)
    terms = activation_backward(
        pre, scaled, d_pre, z_tile, s, row, column, mask, offset, limit, FFN, FUNCTION, GATED
    )
    tl.store(shares + row * tl.num_programs(1) + tl.program_id(1), tl.sum(terms, 1)[:, None], used)


def combine(rows: Tensor, plan: Plan) -> Tensor:
    count, topk = plan.row.shape
    hidden = rows.shape[1]
    tokens = rows.new_empty(count, hidden)
    grid, tile = row_tiles(count, hidden)
    _combine[grid](rows, plan.row, tokens, count, len(plan.pair) - 1, topk, hidden, **tile)
    return tokens


@triton.jit(do_not_specialize=["count", "spare"])
def _combine(
    rows, row_of_pair, tokens, count, spare,
    TOPK: tl.constexpr, HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, column, exists, mask = own_tile(count, HIDDEN, ROWS, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for slot in range(TOPK):
        row = tl.load(row_of_pair + token * TOPK + slot, exists, other=0).to(tl.int64)
        total += read(rows + row * HIDDEN + column, mask & (row < spare))
    write(tokens + token * HIDDEN + column, total, mask)
