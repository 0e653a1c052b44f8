"""How the grouped GEMMs are cut into tiles, and their main loop.

The sizes are a table, not autotuned, so that every run and every rank rounds alike. They come from the
compiler's counts of registers and shared memory; `tools/gpu_check.py` times others.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.core._kernels._triton import INTERPRETED
from megatron.core._kernels._triton.common import multiply_add


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


HOPPER = {
    "product": Tile(128, 256, 64, 8, 4),
    "weight_grad": Tile(128, 256, 64, 8, 4),
    "gathered_weight_grad": Tile(128, 256, 64, 8, 7),  # Loading the index takes up stages.
    "up": Tile(128, 128, 64, 8, 4),  # Twice as wide if gated.
    "down_grad": Tile(128, 128, 64, 8, 4),
}
# For all other GPUs, within the 99 KiB of shared memory that the smallest of them has.
AMPERE = {
    "product": Tile(128, 128, 64, 8, 3),
    "weight_grad": Tile(128, 128, 64, 8, 3),
    "gathered_weight_grad": Tile(128, 128, 32, 8, 7),
    "up": Tile(128, 64, 64, 8, 3),
    "down_grad": Tile(128, 128, 64, 8, 3),
}
_FP32 = Tile(64, 64, 16, 8, 2)  # Exact products, so no tensor cores.


@cache
def table(device: torch.device) -> dict[str, Tile]:
    return HOPPER if INTERPRETED or triton.runtime.driver.active.get_current_target().arch == 90 else AMPERE


def settings(kernel: str, operand: Tensor, columns: int) -> dict[str, int]:
    """Return the launch's keywords, for a result of so many columns."""
    tile = _FP32 if operand.dtype == torch.float32 else table(operand.device)[kernel]
    return {
        "ROWS": tile.rows,
        "COLUMNS": min(tile.columns, max(64, triton.next_power_of_2(columns))),
        "DEPTH": tile.depth,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def row_launch(
    kernel: str, operand: Tensor, rows: int, experts: int, columns: int
) -> tuple[tuple[int], dict[str, int]]:
    """Return the grid and keywords of a kernel that uses `find_tile`: enough programs for any group sizes."""
    chosen = settings(kernel, operand, columns)
    programs = (rows // chosen["ROWS"] + experts) * triton.cdiv(columns, chosen["COLUMNS"])
    return (programs,), chosen | {"EXPERTS": experts, "PADDED_EXPERTS": triton.next_power_of_2(experts)}


@triton.jit
def in_bands(program, rows, columns):
    """The tile of a program. Programs that run together cover a few rows, and so share operands in L2."""
    first = program // (8 * columns) * 8
    height, within = tl.minimum(rows - first, 8), program % (8 * columns)
    return first + within % height, within // height


@triton.jit
def find_tile(
    ends, WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """This program's expert, first row, rows left in the group (none for a surplus one) and first column."""
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    tile, column_tile = in_bands(tl.program_id(0), tl.num_programs(0) // across, across)
    each = tl.arange(0, PADDED_EXPERTS)
    end = tl.load(ends + each, each < EXPERTS, other=0)
    start = tl.load(ends + each - 1, (each > 0) & (each < EXPERTS), other=0)
    tiles = (end - start + ROWS - 1) // ROWS
    tiles_so_far = tl.cumsum(tiles, 0)
    first = start + (tile - tiles_so_far + tiles) * ROWS
    mine = ((tiles_so_far - tiles <= tile) & (tile < tiles_so_far)).to(tl.int32)
    expert, row = tl.sum(mine * each).to(tl.int64), tl.sum(mine * first).to(tl.int64)
    return expert, row, tl.sum(mine * (end - first)), column_tile * COLUMNS


@triton.jit
def products(
    left, matrix, column,
    LENGTH: tl.constexpr, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr, BOTH: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The rows that `left` [rows, 1] points to, times `column` [1, columns] of a [LENGTH, WIDTH] matrix.

    With BOTH, the second result is the product with the matrix that follows it in memory.
    """
    k = tl.arange(0, DEPTH)
    left += k[None, :]
    if TRANSPOSED:
        right, step = matrix + column.to(tl.int64) * LENGTH + k[:, None], DEPTH
    else:
        right, step = matrix + (k[:, None] * WIDTH + column), DEPTH * WIDTH
    first = tl.full((left.shape[0], COLUMNS), 0, tl.float32)
    second = first
    for done in range(0, LENGTH, DEPTH):
        within = (k < LENGTH - done) | (LENGTH % DEPTH == 0)
        rows = tl.load(left, within[None, :], other=0)
        mask = within[:, None] & ((column < WIDTH) | (WIDTH % COLUMNS == 0))
        first = multiply_add(rows, tl.load(right, mask, other=0), first)
        if BOTH:
            second = multiply_add(rows, tl.load(right + LENGTH * WIDTH, mask, other=0), second)
        left += DEPTH
        right += step
    return first, second


@triton.jit
def _halves(x):
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def quarters(x):
    """Four slices of columns. An epilogue that loads beside a whole accumulator runs out of registers."""
    left, right = _halves(x)
    first, second = _halves(left)
    third, fourth = _halves(right)
    return first, second, third, fourth
