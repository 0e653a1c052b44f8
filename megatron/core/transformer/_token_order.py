"""Between a rank's tokens and the whole micro-batch's, in an order that no layout changes.

Dim 0 goes position by position, with `batch_size` rows for each.
"""

import torch
from torch import Tensor

from megatron.core._parallel import comm, context_parallel, transfers
from megatron.core._parallel.comm import Group
from megatron.core._step import microbatches


def all_tokens(own: Tensor, holders: Group, cp: Group, batch_size: int = 1) -> Tensor:
    """Gather the rows of `holders`, which is `cp` or `tp_cp`.

    Backward gives each rank the summed gradient of its own.
    """
    by_rank = transfers.all_gather(own, holders) if own.requires_grad else comm.all_gather(own, holders)
    if comm.size(cp) == 1:
        return by_rank
    by_position = by_rank.unflatten(0, (-1, batch_size))
    order = gathered_order(len(by_position) // comm.size(cp), cp, own.device)
    return by_position.index_select(0, order).flatten(0, 1)


def gathered_order(own_length: int, cp: Group, device: torch.device) -> Tensor:
    """Say where each position is found once the tokens of the ranks of `cp` are laid end to end."""
    boundaries = microbatches.current().boundaries or context_parallel.whole_rows(own_length, cp, device)
    return boundaries.gathered


def own_tokens(whole: Tensor, tp: Group, cp: Group, batch_size: int = 1) -> Tensor:
    """Pick this rank's rows out of the whole micro-batch's. `tp` is None unless they are split over it."""
    count = len(whole) // (comm.size(tp) * comm.size(cp))
    if comm.size(cp) == 1:
        return whole.narrow(0, comm.rank(tp) * count, count)
    boundaries = microbatches.current().boundaries
    positions = context_parallel.positions(count // batch_size, cp, tp, boundaries, whole.device)
    return whole.unflatten(0, (-1, batch_size)).index_select(0, positions).flatten(0, 1)
