"""Grouped GEMMs that never read the group sizes on the host, on any GPU from Ampere on."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.core._kernels import _triton
from megatron.core._kernels._experts_torch import GroupedMmGemms, Plan
from megatron.core._kernels._triton.common import between, multiply_add, read, write
from megatron.core._kernels._triton.tiles import find_tile, in_bands, products, quarters, row_launch, settings


class TritonGemms:
    def unsuitable(self, device: torch.device, dtype: torch.dtype, hidden: int, ffn: int) -> str | None:
        return _triton.unsuitable(device, dtype)

    def forward(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return _multiply(rows, weights, ends, transposed=True)

    def input_grad(self, grad: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return _multiply(grad, weights, ends, transposed=False)

    def weight_grad(self, total: Tensor, grad: Tensor, rows: Tensor, ends: Tensor) -> None:
        add_weight_grad(total, grad, rows, ends)


class MixedGemms(GroupedMmGemms):
    """Takes torch's products, but our weight gradient, which is added to its total unrounded."""

    def weight_grad(self, total: Tensor, grad: Tensor, rows: Tensor, ends: Tensor) -> None:
        if grad.itemsize > 2:  # Torch's loses nothing then, and ours would use no tensor cores.
            super().weight_grad(total, grad, rows, ends)
        else:
            add_weight_grad(total, grad, rows, ends)


def _multiply(rows: Tensor, weights: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    width = weights.shape[1 if transposed else 2]
    result = rows.new_empty(len(rows), width)
    grid, keywords = row_launch("product", rows, len(rows), len(ends), width)
    _product[grid](rows, weights, ends, result, rows.shape[1], width, transposed, **keywords)
    return result


@triton.jit
def _product(
    rows, weights, ends, result,
    LENGTH: tl.constexpr, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    expert, first, count, first_column = find_tile(ends, WIDTH, EXPERTS, PADDED_EXPERTS, ROWS, COLUMNS)
    if count == 0:
        return
    row, column = tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
    # Past the group's end the last row repeats, which spares the main loop a mask.
    left = rows + first * LENGTH + tl.minimum(row, count - 1) * LENGTH
    total, _ = products(
        left, weights + expert * LENGTH * WIDTH, column, LENGTH, WIDTH, TRANSPOSED, False, COLUMNS, DEPTH
    )
    write(result + first * WIDTH + (row * WIDTH + column), total, (row < count) & (column < WIDTH))


def add_weight_grad(
    total: Tensor, grad: Tensor, rows: Tensor, ends: Tensor, plan: Plan | None = None, gather: str = ""
) -> None:
    """Add grad' rows to total[e].

    The operand that `gather` names has one row a token, found through `plan`.
    """
    experts, height, width = total.shape
    chosen = settings("gathered_weight_grad" if gather else "weight_grad", rows, width)
    grid = triton.cdiv(height, chosen["ROWS"]) * triton.cdiv(width, chosen["COLUMNS"]), experts
    pairs, topk = (plan.pair, plan.row.shape[1]) if plan else (None, 1)
    dense = total.contiguous()
    _weight_grad[grid](dense, grad, rows, ends, pairs, topk, gather, height, width, **chosen)
    if dense is not total:
        total.copy_(dense)


@triton.jit
def _weight_grad(
    total, grad, rows, ends, pairs,
    TOPK: tl.constexpr, GATHER: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(1)
    start, end = tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)
    if start == end:
        return
    down, across = in_bands(tl.program_id(0), (HEIGHT + ROWS - 1) // ROWS, (WIDTH + COLUMNS - 1) // COLUMNS)
    out, column = down * ROWS + tl.arange(0, ROWS)[:, None], across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    has_out, has_column = (out < HEIGHT) | (HEIGHT % ROWS == 0), (column < WIDTH) | (WIDTH % COLUMNS == 0)
    product = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for first in between(start, end, DEPTH):
        row = first + tl.arange(0, DEPTH)
        used = row < end
        if GATHER != "":
            token = tl.load(pairs + row, used, other=0) // TOPK
        left = grad + (token if GATHER == "grad" else row).to(tl.int64)[None, :] * HEIGHT + out
        right = rows + (token if GATHER == "rows" else row).to(tl.int64)[:, None] * WIDTH + column
        product = multiply_add(
            tl.load(left, has_out & used[None, :], other=0),
            tl.load(right, used[:, None] & has_column, other=0),
            product,
        )
    total += (expert.to(tl.int64) * HEIGHT + down * ROWS) * WIDTH
    parts = quarters(product)
    for part in tl.static_range(4):
        some = across * COLUMNS + part * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4)[None, :]
        at, mask = total + (tl.arange(0, ROWS)[:, None] * WIDTH + some), has_out & (some < WIDTH)
        write(at, read(at, mask) + parts[part], mask)
