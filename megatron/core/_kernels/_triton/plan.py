"""The routing plan as a stable counting sort: count in blocks, sum the counts, place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.core._kernels._experts_torch import Plan

_BLOCK = 128


def plan(expert_ids: Tensor, experts: int, assignments: int | None) -> Plan:
    pairs = expert_ids.numel()
    blocks = triton.cdiv(pairs, _BLOCK)
    spare = pairs if assignments is None else assignments
    counts = expert_ids.new_zeros(experts, blocks, dtype=torch.int32)
    _count[(blocks,)](expert_ids, counts, pairs, experts, _BLOCK)
    ends = counts.flatten().cumsum(0, dtype=torch.int32)
    pair, row = counts.new_zeros(spare + 1), counts.new_empty(expert_ids.shape)
    _place[(blocks,)](expert_ids, ends, pair, row, pairs, experts, spare, _BLOCK)
    return Plan(pair, row, ends[blocks - 1 :: blocks].clone(memory_format=torch.contiguous_format))


@triton.jit
def _block(expert_ids, pairs, experts, BLOCK: tl.constexpr):
    """This block's pairs, which are valid, which share an expert, and their cells in the table of counts."""
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    given = tl.load(expert_ids + pair, pair < pairs, other=-1)
    valid = (given >= 0) & (given < experts)
    expert = tl.where(valid, given, -1).to(tl.int32)
    cell = expert.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    return pair, valid, expert[:, None] == expert[None, :], cell


@triton.jit(do_not_specialize=["pairs", "experts"])
def _count(expert_ids, counts, pairs, experts, BLOCK: tl.constexpr):
    _, valid, same, cell = _block(expert_ids, pairs, experts, BLOCK)
    tl.store(counts + cell, tl.sum(same.to(tl.int32), 1), valid)  # All who share a cell store the same.


@triton.jit(do_not_specialize=["pairs", "experts", "spare"])
def _place(expert_ids, ends, pair_of_row, row_of_pair, pairs, experts, spare, BLOCK: tl.constexpr):
    pair, valid, same, cell = _block(expert_ids, pairs, experts, BLOCK)
    from_here_on = tl.sum((same & (pair[None, :] >= pair[:, None])).to(tl.int32), 1)
    row = tl.where(valid, tl.load(ends + cell, valid, other=0) - from_here_on, spare)
    tl.store(row_of_pair + pair, row, pair < pairs)
    tl.store(pair_of_row + row, pair, row < spare)
