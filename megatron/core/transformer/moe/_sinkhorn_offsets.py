"""The running mean of Sinkhorn's offsets, with which evaluation chooses as training does."""

import torch
from torch import Tensor

from megatron.core._kernels._operator import no_result, operator
from megatron.core._parallel import comm
from megatron.core._step import microbatches

NAME = "sinkhorn_offsets"
_MOMENTUM = 0.9


@operator(no_result, mutates=("totals",))
def add_offsets(totals: Tensor, offsets: Tensor) -> None:
    """Add a micro-batch's offsets [E] to `totals` [E + 1], whose last counts them. A shift is no change."""
    if not microbatches.is_recomputing():
        totals[:-1] += offsets - offsets.mean()
        totals[-1] += 1


def end_step(mean: Tensor, totals: Tensor, data_parallel: comm.Group) -> None:
    """Move `mean` towards that of the global batch. Zeros, as a new model has, are replaced by it."""
    comm.all_reduce(totals, data_parallel)
    latest = totals[:-1] / totals[-1].clamp(min=1)
    moved = torch.where(mean.any(), latest.lerp(mean, _MOMENTUM), latest)
    mean.copy_(torch.where(totals[-1] > 0, moved, mean))
    totals.zero_()
