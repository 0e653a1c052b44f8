"""Context parallelism by all-to-all: the ranks trade parts of the sequence for shares of the heads."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from megatron.core._parallel import comm
from megatron.core._parallel.transfers import Transfer
from megatron.core.transformer._token_order import gathered_order


def own_heads(x: Tensor, segments: Sequence[int], cp: comm.Group) -> Tensor:
    """Keep this rank's share of each of the `segments` of dim 0, of a weight that all ranks hold."""
    if comm.size(cp) == 1:
        return x
    return torch.cat([segment.chunk(comm.size(cp))[comm.rank(cp)] for segment in x.split(list(segments))])


def to_heads(segments: Sequence[Tensor], cp: comm.Group) -> Tensor:
    """Turn tensors [s / CP, b, width] into one [s, b, all widths / CP], in order. One all-to-all."""
    by_rank = torch.cat([x.unflatten(-1, (comm.size(cp), -1)).movedim(2, 0) for x in segments], dim=-1)
    order = gathered_order(by_rank.shape[1], cp, by_rank.device)
    return Transfer(by_rank, cp, partial(_collect, order), partial(_deal_out, order)).wait()


def to_sequence(x: Tensor, cp: comm.Group) -> Tensor:
    """Turn [s, b, heads / CP, d] into [s / CP, b, heads, d]. One all-to-all."""
    order = gathered_order(len(x) // comm.size(cp), cp, x.device)
    by_rank = Transfer(x, cp, partial(_deal_out, order), partial(_collect, order)).wait()
    return by_rank.movedim(0, 2).flatten(2, 3)


def _collect(order: Tensor, by_rank: Tensor, cp: comm.Group) -> comm.Pending:
    """Turn [CP, s / CP, ...], a part for each rank, into [s, ...]."""
    parts = _all_to_all(by_rank, cp)
    return comm.Pending(lambda: parts.wait().flatten(0, 1).index_select(0, order))


def _deal_out(order: Tensor, whole: Tensor, cp: comm.Group) -> comm.Pending:
    """Undo `_collect`."""
    end_to_end = whole.new_empty(whole.shape).index_copy_(0, order, whole)
    return _all_to_all(end_to_end.unflatten(0, (comm.size(cp), -1)), cp)


def _all_to_all(by_rank: Tensor, cp: comm.Group) -> comm.Pending:
    one_each = [1] * len(by_rank)
    return comm.start_all_to_all(by_rank, one_each, one_each, cp)
