"""Finds and words the cause of a step that is not finite."""

from collections.abc import Sequence

from torch import Tensor

from megatron.core._base.errors import RunError
from megatron.core._base.wording import rank_names, some
from megatron.core._parallel import comm
from megatron.core.optimizer._norms import squared_norms
from megatron.core.optimizer._shards import Shard


class NotFiniteError(RunError):
    """Is raised on all ranks at the same step. `step` says which, in the words of whoever counts them."""

    def __init__(self, step: str, cause: str) -> None:
        super().__init__(step, cause)
        self.step = step
        self.cause = cause

    def __str__(self) -> str:
        way_out = "To go on after such steps, pass --no-check-for-nan-in-loss-and-grad."
        return f"{skipped(self.step, self.cause)} {way_out}"


def skipped(step: str, cause: str) -> str:
    return f"{step}: step skipped, as {cause}."


def find_cause(
    shards: Sequence[Shard], loss: Tensor | None, axes: Sequence[comm.Group], overflow_is_usual: bool
) -> str | None:
    """Name the ranks whose loss, and the parameters whose gradient, is not finite.

    All ranks of the `axes` call it. With `overflow_is_usual`, a gradient alone is no cause, and gives None.
    """
    rank = comm.rank(comm.world())
    loss_is_finite = loss is None or bool(loss.isfinite().all())
    ranks_with_bad_loss = sorted(_gathered([] if loss_is_finite else [rank], axes))
    if overflow_is_usual and not ranks_with_bad_loss:
        return None
    holders: dict[str, list[int]] = {}
    for key, holder in _gathered([(key, rank) for key in _bad_gradients(shards)], axes):
        holders.setdefault(key, []).append(holder)

    causes = []
    if ranks_with_bad_loss:
        causes.append(f"the loss is not finite on {rank_names(ranks_with_bad_loss)}")
    if holders:
        places = [f"{key} ({rank_names(ranks)})" for key, ranks in holders.items()]
        causes.append(f"the gradient is not finite in {some(places)}")
    return " and ".join(causes) or "the gradient's norm is not finite"


def _bad_gradients(shards: Sequence[Shard]) -> list[str]:
    if not shards:
        return []
    finite = squared_norms([shard.grad for shard in shards], shards[0].grad.device).isfinite().tolist()
    return [shard.placed.key for shard, is_finite in zip(shards, finite, strict=True) if not is_finite]


def _gathered(items: list, axes: Sequence[comm.Group]) -> list:
    """Join the lists of all ranks."""
    for group in axes:
        items = [item for of_rank in comm.all_gather_objects(items, group) for item in of_rank]
    return items
