"""Between a rank's tokens and the whole micro-batch's, in an order that no layout changes.

Rows go position by position, with the `batch_size` samples of one position side by side.
"""

from torch import Tensor

from megatron.core._parallel import comm, context_parallel, transfers
from megatron.core._step import microbatches
from megatron.core.process_groups_config import ProcessGroupCollection


def all_tokens(own: Tensor, batch_size: int, groups: ProcessGroupCollection) -> Tensor:
    """Gather every rank's rows on `tp_cp`. Backward gives each rank the summed gradient of its own."""
    if own.requires_grad:
        by_rank = transfers.all_gather(own, groups.tp_cp)
    else:
        by_rank = comm.all_gather(own, groups.tp_cp)
    if comm.size(groups.cp) == 1:
        return by_rank
    by_position = by_rank.unflatten(0, (-1, batch_size))
    boundaries = microbatches.current().boundaries
    if boundaries is None:
        boundaries = context_parallel.whole_rows(
            len(by_position) // comm.size(groups.cp), groups.cp, own.device
        )
    return by_position.index_select(0, boundaries.gathered).flatten(0, 1)


def own_tokens(whole: Tensor, batch_size: int, groups: ProcessGroupCollection) -> Tensor:
    """Pick this rank's rows out of the whole micro-batch's."""
    count = len(whole) // comm.size(groups.tp_cp)
    if comm.size(groups.cp) == 1:
        return whole.narrow(0, comm.rank(groups.tp_cp) * count, count)
    boundaries = microbatches.current().boundaries
    positions = context_parallel.positions(
        count // batch_size, groups.cp, groups.tp, boundaries, whole.device
    )
    return whole.unflatten(0, (-1, batch_size)).index_select(0, positions).flatten(0, 1)
