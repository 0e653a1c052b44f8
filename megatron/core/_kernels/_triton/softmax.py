"""The softmax of the logits, in place and with no fp32 copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.core._kernels._triton.common import write

_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def softmax_(logits: Tensor) -> Tensor:
    """Replace each row of a contiguous matrix by its softmax; return its peak and sum, as [T, 2]."""
    sums = logits.new_empty(len(logits), 2, dtype=torch.float32)
    width = logits.shape[1]
    _softmax[(len(logits),)](logits, sums, width, min(triton.next_power_of_2(width), 8192), num_warps=16)
    return sums


@triton.jit
def _softmax(logits, sums, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    logits += row * WIDTH
    peak, total = tl.full((), _LOWEST, tl.float32), tl.full((), 0, tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        mask = first + column < WIDTH
        x = tl.where(mask, tl.load(logits + first + column, mask).to(tl.float32), -float("inf"))
        higher = tl.maximum(peak, tl.max(x))
        peak, total = higher, total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher))
    share = 1 / tl.where(total < 1, 1, total)
    for first in range(0, WIDTH, COLUMNS):
        mask = first + column < WIDTH
        x = tl.load(logits + first + column, mask).to(tl.float32)
        write(logits + first + column, tl.exp(x - peak) * share, mask)
    tl.store(sums + 2 * row, peak)
    tl.store(sums + 2 * row + 1, total)
