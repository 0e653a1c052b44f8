"""Keyed dropout in one pass, with the hash of `rng`. Backward hashes again, so no mask is stored."""

import triton
import triton.language as tl
from torch import Tensor

from megatron.core._base import rng
from megatron.core._kernels._triton.common import read, write

_TILE_ROWS, _TILE_COLUMNS = 4, 512


def drop(x: Tensor, of_rows: Tensor, of_columns: Tensor, probability: float, key: int) -> Tensor:
    """Apply dropout. `of_rows` [n, rows] has each row's coordinates, and `of_columns` the last one."""
    result = x.new_empty(x.shape)
    rows, width = of_rows[0].numel(), x.shape[-1]
    grid = triton.cdiv(rows, _TILE_ROWS), triton.cdiv(width, _TILE_COLUMNS)
    _dropout[grid](
        x.contiguous(), of_rows, of_columns, result, rows, key, rng.threshold(probability), 1 - probability,
        len(of_rows), width, _TILE_ROWS, _TILE_COLUMNS,
    )  # fmt: skip
    return result


@triton.jit
def _next(key, coordinate):
    state = (coordinate + 1).to(tl.uint64) * 0x9E3779B97F4A7C15 + key
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    return state ^ state >> 31


@triton.jit(do_not_specialize=["rows", "key", "threshold"])
def _dropout(
    x, of_rows, of_columns, result, rows, key, threshold, kept_share,
    COORDINATES: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    state = key.to(tl.int64).to(tl.uint64)
    for coordinate in tl.static_range(COORDINATES):
        state = _next(state, tl.load(of_rows + coordinate * rows + row, row < rows, other=0))
    bits = _next(state, tl.load(of_columns + column, column < WIDTH, other=0)).to(tl.int64)
    at, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
    write(result + at, tl.where(bits < threshold, 0, read(x + at, mask) / kept_share), mask)
