"""The dispatcher's route as a plan like the experts', with ranks in the place of experts."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.core._kernels._experts_torch import Plan
from megatron.core._kernels._triton import rows as row_kernels
from megatron.core._kernels._triton.common import between
from megatron.core._kernels.dispatch import ExpertRanks, Message, TorchRoute

_TILE = 4096


class TritonRoute(TorchRoute):
    """Takes one launch for each step."""

    def __init__(self, expert_ids: Tensor, ranks: ExpertRanks) -> None:
        self._expert_ids, self._ranks = expert_ids.contiguous(), ranks
        tokens, topk = expert_ids.shape
        slots = triton.next_power_of_2(topk)
        self._sizes = {
            "LOCAL": ranks.local_experts,
            "OWNERS": ranks.owners,
            "SHARERS": ranks.sharers,
            "ADJOIN": ranks.sharers_adjoin,
            "TOPK": topk,
            "SLOTS": slots,
            "BLOCK": max(_TILE // max(slots, 4), 1),
            "num_warps": 8,
        }
        self.counts = expert_ids.new_empty(ranks.size, 2, dtype=torch.int64)
        _count_visits[(ranks.size,)](self._expert_ids, self.counts, tokens, **self._sizes)

    def place(self, rows: int) -> None:
        expert_ids = self._expert_ids
        ranks = self._ranks.size
        del self._expert_ids
        tokens, topk = expert_ids.shape
        row = expert_ids.new_full((tokens, topk * self._ranks.sharers), rows, dtype=torch.int32)
        pair, ends = row.new_empty(rows + 1), row.new_empty(ranks)
        padded = triton.next_power_of_2(ranks)
        _place_visits[(ranks,)](expert_ids, self.counts, pair, row, ends, tokens, padded, **self._sizes)
        self._plan = Plan(pair, row, ends)

    def gather(self, tokens: Tensor) -> Tensor:
        return row_kernels.gather(tokens.contiguous(), self._plan)[:-1]

    def combine(self, rows: Tensor) -> Tensor:
        return row_kernels.combine(rows.contiguous(), self._plan)

    def pack(self, layout: Message, matrices: Sequence[Tensor]) -> Tensor:
        message = layout.empty(len(matrices[0]), matrices[0].device)
        _copy([matrix.contiguous() for matrix in matrices], layout.fields(message))
        return message

    def pack_tokens(self, layout: Message, matrices: Sequence[Tensor]) -> Tensor:
        message = layout.empty(len(self._plan.pair) - 1, matrices[0].device)
        _copy([matrix.contiguous() for matrix in matrices], layout.fields(message), self._plan)
        return message

    def unpack(self, layout: Message, message: Tensor, first_expert: int) -> tuple[Tensor, Tensor, Tensor]:
        fields = layout.fields(message)
        rows, probs = (field.new_empty(field.shape) for field in fields[:2])
        expert_ids = probs.new_empty(probs.shape, dtype=torch.int64)
        _copy(fields, [rows, probs, expert_ids], first_expert=first_expert)
        return rows, probs, expert_ids


@triton.jit
def _owner_and_sharer(OWNERS: tl.constexpr, SHARERS: tl.constexpr, ADJOIN: tl.constexpr):
    rank = tl.program_id(0)
    if ADJOIN:
        return rank // SHARERS, rank % SHARERS
    else:
        return rank % OWNERS, rank // OWNERS


@triton.jit
def _choices(expert_ids, token, tokens, owner, LOCAL: tl.constexpr, TOPK: tl.constexpr, SLOTS: tl.constexpr):
    """How many of each token's choices are this owner's, and how many are those of the owners before it."""
    slot = tl.arange(0, SLOTS)[None, :]
    exists = (token[:, None] < tokens) & (slot < TOPK)
    expert = tl.load(expert_ids + token[:, None] * TOPK + slot, exists, other=-1).to(tl.int32)
    here = (expert >= owner * LOCAL) & (expert < (owner + 1) * LOCAL)
    earlier = (expert >= 0) & (expert < owner * LOCAL)
    return tl.sum(here.to(tl.int32), 1), tl.sum(earlier.to(tl.int32), 1)


@triton.jit(do_not_specialize=["tokens"])
def _count_visits(
    expert_ids, counts, tokens,
    LOCAL: tl.constexpr, OWNERS: tl.constexpr, SHARERS: tl.constexpr, ADJOIN: tl.constexpr,
    TOPK: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    owner, _sharer = _owner_and_sharer(OWNERS, SHARERS, ADJOIN)
    visits, choices = tl.full((BLOCK,), 0, tl.int32), tl.full((BLOCK,), 0, tl.int32)
    for first in between(0, tokens, BLOCK):
        here, _earlier = _choices(expert_ids, first + tl.arange(0, BLOCK), tokens, owner, LOCAL, TOPK, SLOTS)
        visits += (here > 0).to(tl.int32)
        choices += here
    tl.store(counts + 2 * tl.program_id(0), tl.sum(visits).to(tl.int64))
    tl.store(counts + 2 * tl.program_id(0) + 1, tl.sum(choices).to(tl.int64))


@triton.jit(do_not_specialize=["tokens"])
def _place_visits(
    expert_ids, counts, pair_of_row, row_of_pair, ends, tokens,
    RANKS: tl.constexpr, LOCAL: tl.constexpr, OWNERS: tl.constexpr, SHARERS: tl.constexpr,
    ADJOIN: tl.constexpr, TOPK: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A visit's slot is the number of the token's choices on earlier ranks, so slots are in rank order."""
    owner, sharer = _owner_and_sharer(OWNERS, SHARERS, ADJOIN)
    rank = tl.arange(0, RANKS)
    end = tl.sum(tl.load(counts + 2 * rank, rank < tl.program_id(0), other=0).to(tl.int32))
    for first in between(0, tokens, BLOCK):
        token = first + tl.arange(0, BLOCK)
        here, earlier = _choices(expert_ids, token, tokens, owner, LOCAL, TOPK, SLOTS)
        visits = (here > 0).to(tl.int32)
        row = end + tl.cumsum(visits, 0) - 1
        if ADJOIN:
            pair = (token * TOPK + earlier) * SHARERS + sharer
        else:
            pair = (token * SHARERS + sharer) * TOPK + earlier
        tl.store(row_of_pair + pair, row, here > 0)
        tl.store(pair_of_row + row, pair, here > 0)
        end += tl.sum(visits)
    tl.store(ends + tl.program_id(0), end)


def _copy(
    sources: Sequence[Tensor], targets: Sequence[Tensor], plan: Plan | None = None, first_expert: int = 0
) -> None:
    """Copy rows, weights and perhaps expert numbers. With a `plan` the sources have a row for each token."""
    count, hidden = targets[0].shape
    topk = targets[1].shape[1]
    if count == 0:
        return
    columns, slots = min(triton.next_power_of_2(hidden), 256), triton.next_power_of_2(topk)
    height = max(_TILE // max(columns, slots, 32), 1)
    grid = triton.cdiv(count, height), triton.cdiv(hidden, columns)
    has_ids = len(sources) == 3
    _copy_fields[grid](
        sources[0], targets[0], sources[1], targets[1],
        sources[2] if has_ids else None, targets[2] if has_ids else None,
        plan.pair if plan else None, count, first_expert,
        sources[0].stride(0), targets[0].stride(0), sources[1].stride(0), targets[1].stride(0),
        sources[-1].stride(0), targets[-1].stride(0),
        plan.row.shape[1] if plan else 1, hidden, topk, slots, height, columns, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "first_expert"])
def _copy_fields(
    rows_in, rows_out, probs_in, probs_out, ids_in, ids_out, pairs, count, first_expert,
    ROWS_IN: tl.constexpr, ROWS_OUT: tl.constexpr, PROBS_IN: tl.constexpr, PROBS_OUT: tl.constexpr,
    IDS_IN: tl.constexpr, IDS_OUT: tl.constexpr,
    PAIRS: tl.constexpr, HIDDEN: tl.constexpr, TOPK: tl.constexpr, SLOTS: tl.constexpr,
    HEIGHT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The constants named after the matrices are their rows' strides."""
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    source = row
    if pairs is not None:
        source = (tl.load(pairs + row, row < count, other=0) // PAIRS).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < count) & (column < HIDDEN)
    tl.store(rows_out + row * ROWS_OUT + column, tl.load(rows_in + source * ROWS_IN + column, mask), mask)
    slot = tl.arange(0, SLOTS)[None, :]
    labels = (row < count) & (slot + tl.program_id(1) * TOPK < TOPK)  # In the first column of tiles.
    tl.store(probs_out + row * PROBS_OUT + slot, tl.load(probs_in + source * PROBS_IN + slot, labels), labels)
    if ids_in is not None:
        expert = tl.load(ids_in + source * IDS_IN + slot, labels) - first_expert
        tl.store(ids_out + row * IDS_OUT + slot, expert.to(ids_out.dtype.element_ty), labels)
