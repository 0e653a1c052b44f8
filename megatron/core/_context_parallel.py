"""Which tokens of a sequence a rank holds.

A sequence is cut into 2 x CP chunks, and rank r holds chunks r and 2 x CP - 1 - r, so that every rank does
the same causal work. Sequence parallelism then gives each TP rank a consecutive part of that.
"""

from itertools import pairwise

import torch
from torch import Tensor

from megatron.core import _comm
from megatron.core._comm import Group
from megatron.core._errors import UserError


def chunks(length: int, cp: Group) -> list[range]:
    """The runs of positions that this rank holds of a sequence of `length`."""
    ranks, rank = _comm.size(cp), _comm.rank(cp)
    if ranks == 1:
        return [range(length)]
    size, rest = divmod(length, 2 * ranks)
    if rest:
        raise UserError(
            f"A sequence of {length} cannot be cut into 2 x {ranks} context-parallel chunks; pad it."
        )
    return [range(chunk * size, (chunk + 1) * size) for chunk in (rank, 2 * ranks - 1 - rank)]


def own_tokens(tensor: Tensor, dim: int, cp: Group) -> Tensor:
    """This rank's part of a tensor that has the whole sequence on `dim`."""
    if _comm.size(cp) == 1:
        return tensor
    return torch.cat([tensor.narrow(dim, run.start, len(run)) for run in chunks(tensor.shape[dim], cp)], dim)


def in_order(by_rank: Tensor) -> Tensor:
    """[CP, s / CP, ...] as the ranks hold it, to [s, ...]."""
    if len(by_rank) == 1:
        return by_rank.squeeze(0)
    early, late = by_rank.chunk(2, dim=1)
    return torch.cat([early, late.flip(0)]).flatten(0, 1)


def positions(
    local_length: int,
    cp: Group,
    tp: Group,
    boundaries: tuple[int, ...] | None,
    device: torch.device,
    restart: bool = False,
) -> Tensor:
    """The global positions of this rank's tokens. `tp` is None unless the sequence is split over it.

    Packed sequences, between `boundaries`, are each cut on their own; `restart` counts from 0 in each.
    """
    length = local_length * _comm.size(cp) * _comm.size(tp)
    runs = [
        torch.arange(run.start, run.stop, device=device) + (0 if restart else start)
        for start, end in pairwise(boundaries or (0, length))
        for run in chunks(end - start, cp)
    ]
    return torch.cat(runs).narrow(0, _comm.rank(tp) * local_length, local_length)


def shifts(tensor: Tensor, count: int, cp: Group, boundaries: tuple[int, ...] | None) -> list[Tensor]:
    """This rank's tokens, on dim 0, replaced by those 1 to `count` places on. Past a sequence's end: zeros.

    One all-gather on `cp`, of whole tensors: this is for ids and masks, not activations.
    """
    ranks = _comm.size(cp)
    lengths = [(end - start) // ranks for start, end in pairwise(boundaries or (0, len(tensor) * ranks))]
    sequences = [in_order(part) for part in _comm.all_gather(tensor[None], cp).split(lengths, dim=1)]
    extended = [torch.cat([whole, whole.new_zeros(count, *whole.shape[1:])]) for whole in sequences]
    return [
        torch.cat([own_tokens(whole.narrow(0, step, len(whole) - count), 0, cp) for whole in extended])
        for step in range(1, count + 1)
    ]
