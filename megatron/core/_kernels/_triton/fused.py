"""The two GEMMs that gather their own rows and end in the activation or in its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.core._kernels._experts_torch import Plan
from megatron.core._kernels._experts_types import Layer
from megatron.core._kernels._triton.common import (
    activate,
    activation_backward,
    keywords_of,
    read,
    rounded,
    up_factor,
    write,
)
from megatron.core._kernels._triton.tiles import find_tile, products, quarters, row_launch


def up(layer: Layer, scale: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    """Compute H and s A."""
    w1, w2, b1, _ = layer.weights
    experts, hidden, ffn = w2.shape
    rows = len(plan.pair)
    pre, scaled = w1.new_empty(rows, w1.shape[1]), w1.new_empty(rows, ffn)
    grid, keywords = row_launch("up", w1, rows, experts, ffn)
    _up[grid](
        layer.tokens, w1, b1, scale, plan.pair, plan.ends, pre, scaled,
        plan.row.shape[1], hidden, ffn, **keywords_of(layer.activation), **keywords,
    )  # fmt: skip
    return pre, scaled


@triton.jit
def _up(
    tokens, w1, b1, scale, pairs, ends, pre, scaled,
    TOPK: tl.constexpr, HIDDEN: tl.constexpr, FFN: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr,
    offset, limit, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    expert, first, count, first_column = find_tile(ends, FFN, EXPERTS, PADDED_EXPERTS, ROWS, COLUMNS)
    if count == 0:
        return
    width: tl.constexpr = FFN + FFN * GATED
    row, column = tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
    token = (tl.load(pairs + first + row, row < count, other=0) // TOPK).to(tl.int64)
    matrix = w1 + expert * width * HIDDEN
    gate, linear = products(tokens + token * HIDDEN, matrix, column, HIDDEN, FFN, True, GATED, COLUMNS, DEPTH)
    if b1 is not None:
        gate += read(b1 + expert * width + column, column < FFN)
        if GATED:
            linear += read(b1 + expert * width + FFN + column, column < FFN)
    at, mask = pre + first * width + (row * width + column), (row < count) & (column < FFN)
    # The activation starts from the rounded H, as it will in backward.
    gate = rounded(gate, pre)
    tl.store(at, gate, mask)
    active, _ = activate(gate.to(tl.float32), limit, FUNCTION)
    if GATED:
        linear = rounded(linear, pre)
        tl.store(at + FFN, linear, mask)
        active *= up_factor(linear.to(tl.float32), offset, limit)
    write(scaled + first * FFN + (row * FFN + column), active * read(scale + first + row, row < count), mask)


def down_grad(
    layer: Layer, pre: Tensor, scale: Tensor, grad: Tensor, plan: Plan
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute s A, dH and <Z, A>. Z itself is never stored."""
    w2 = layer.weights.w2
    experts, hidden, ffn = w2.shape
    rows = len(pre)
    grid, keywords = row_launch("down_grad", w2, rows, experts, ffn)
    scaled, d_pre = pre.new_empty(rows, ffn), torch.empty_like(pre)
    shares = scale.new_empty(rows, triton.cdiv(ffn, keywords["COLUMNS"]))
    _down_grad[grid](
        grad, w2, pre, scale, plan.pair, plan.ends, scaled, d_pre, shares,
        plan.row.shape[1], hidden, ffn, **keywords_of(layer.activation), **keywords,
    )  # fmt: skip
    return scaled, d_pre, shares.sum(1, keepdim=True)


@triton.jit
def _down_grad(
    grad, w2, pre, scale, pairs, ends, scaled, d_pre, shares,
    TOPK: tl.constexpr, HIDDEN: tl.constexpr, FFN: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr,
    offset, limit, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    expert, first, count, first_column = find_tile(ends, FFN, EXPERTS, PADDED_EXPERTS, ROWS, COLUMNS)
    if count == 0:
        return
    row, column = tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
    token = (tl.load(pairs + first + row, row < count, other=0) // TOPK).to(tl.int64)
    z, _ = products(
        grad + token * HIDDEN, w2 + expert * HIDDEN * FFN, column, HIDDEN, FFN, False, False, COLUMNS, DEPTH
    )
    s, parts = read(scale + first + row, row < count), quarters(z)
    pre += first * (FFN + FFN * GATED)
    d_pre += first * (FFN + FFN * GATED)
    scaled += first * FFN
    terms = tl.full((ROWS, COLUMNS // 4), 0, tl.float32)
    for part in tl.static_range(4):
        some = first_column + part * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4)[None, :]
        mask = (row < count) & (some < FFN)
        terms += activation_backward(
            pre, scaled, d_pre, parts[part], s, row, some, mask, offset, limit, FFN, FUNCTION, GATED
        )
    at = shares + (first + row) * ((FFN + COLUMNS - 1) // COLUMNS) + first_column // COLUMNS
    tl.store(at, tl.sum(terms, 1)[:, None], row < count)
