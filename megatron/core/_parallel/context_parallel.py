"""Which tokens of a sequence a rank holds.

A sequence is cut into 2 x CP chunks, and rank r holds chunks r and 2 x CP - 1 - r, so that every rank does
the same causal work. Sequence parallelism then gives each TP rank a consecutive part of that.
"""

import torch
from torch import Tensor

from megatron.core._parallel import comm, packing
from megatron.core._parallel.comm import Group
from megatron.core._parallel.packing import Boundaries


def chunks(length: int, cp: Group) -> list[range]:
    """List the runs of positions that this rank holds of a sequence of `length`."""
    ranks, rank = comm.size(cp), comm.rank(cp)
    if ranks == 1:
        return [range(length)]
    size = packing.chunk_size(length, ranks)
    return [range(chunk * size, (chunk + 1) * size) for chunk in (rank, 2 * ranks - 1 - rank)]


def own_tokens(tensor: Tensor, dim: int, cp: Group) -> Tensor:
    """Return this rank's part of a tensor that has the whole sequence on `dim`."""
    if comm.size(cp) == 1:
        return tensor
    return torch.cat([tensor.narrow(dim, run.start, len(run)) for run in chunks(tensor.shape[dim], cp)], dim)


def whole_rows(local_length: int, cp: Group, device: torch.device) -> Boundaries:
    """Return the boundaries of rows that each hold one sequence."""
    return packing.of_whole_rows(local_length * comm.size(cp), comm.size(cp), comm.rank(cp), device)


def positions(
    local_length: int,
    cp: Group,
    tp: Group,
    boundaries: Boundaries | None,
    device: torch.device,
    restart: bool = False,
) -> Tensor:
    """Return the global positions of this rank's tokens. `tp` is None unless the sequence is split over it.

    Packed sequences, between `boundaries`, are each cut on their own; `restart` counts from 0 in each.
    """
    first = comm.rank(tp) * local_length
    if boundaries is None and comm.size(cp) == 1:
        return torch.arange(first, first + local_length, device=device)
    if boundaries is None:
        boundaries = whole_rows(local_length * comm.size(tp), cp, device)
    of_cp_rank = boundaries.places if restart else boundaries.positions
    return of_cp_rank.narrow(0, first, local_length)


def shifts(tensor: Tensor, count: int, cp: Group, boundaries: Boundaries | None) -> list[Tensor]:
    """Shift this rank's tokens, on dim 0, by 1 to `count` places. Past a sequence's end come zeros.

    One all-gather on `cp`, of whole tensors: this is for ids and masks, not activations.
    """
    if boundaries is None:
        boundaries = whole_rows(len(tensor), cp, tensor.device)
    whole = comm.all_gather(tensor, cp).index_select(0, boundaries.gathered)
    then_zeros = torch.cat([whole, whole.new_zeros(1, *whole.shape[1:])])
    wanted = [boundaries.positions + step for step in range(1, count + 1)]
    return [then_zeros.index_select(0, later.where(later < boundaries.ends, len(whole))) for later in wanted]
