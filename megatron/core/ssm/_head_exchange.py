"""Context parallelism for a recurrence: the ranks trade parts of the sequence for shares of the heads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron.core._parallel import comm, context_parallel
from megatron.core._parallel.transfers import Transfer
from megatron.core._step import microbatches


def own_heads(x: Tensor, segments: Sequence[int], cp: comm.Group) -> Tensor:
    """Keep this rank's share of each of the `segments` of dim 0, of a weight that all ranks hold."""
    if comm.size(cp) == 1:
        return x
    return torch.cat([segment.chunk(comm.size(cp))[comm.rank(cp)] for segment in x.split(list(segments))])


def to_heads(segments: Sequence[Tensor], cp: comm.Group) -> Tensor:
    """Turn tensors [s / CP, b, width] into one [s, b, all widths / CP], in order. One all-to-all."""
    ranks = comm.size(cp)
    by_rank = torch.cat([x.unflatten(-1, (ranks, -1)).movedim(2, 0) for x in segments], dim=-1)
    received = _all_to_all(by_rank, cp).flatten(0, 1)
    return received.index_select(0, _order(received, cp))


def to_sequence(x: Tensor, cp: comm.Group) -> Tensor:
    """Turn [s, b, heads / CP, d] into [s / CP, b, heads, d]. One all-to-all."""
    by_rank = torch.empty_like(x).index_copy_(0, _order(x, cp), x).unflatten(0, (comm.size(cp), -1))
    return _all_to_all(by_rank, cp).movedim(0, 2).flatten(2, 3)


def _order(whole: Tensor, cp: comm.Group) -> Tensor:
    """Say where each position is found once the ranks' tokens are laid end to end."""
    boundaries = microbatches.current().boundaries
    return (boundaries or context_parallel.whole_rows(len(whole) // comm.size(cp), cp, whole.device)).gathered


def _all_to_all(by_rank: Tensor, cp: comm.Group) -> Tensor:
    def start(tensor: Tensor, group: comm.Group) -> comm.Pending:
        one_each = [1] * len(tensor)
        return comm.start_all_to_all(tensor, one_each, one_each, group)

    return Transfer(by_rank, cp, start, start).wait()
