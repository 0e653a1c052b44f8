"""Steps that must not be applied: those that are not finite and, on request, spikes."""

from argparse import Namespace
from math import isfinite
from statistics import median
from typing import Any

from torch import Tensor

from megatron.core._base.errors import RunError
from megatron.core._parallel import comm
from megatron.training._monitor.wording import rank_names

_WINDOW = 32
_LEAST_HISTORY = 5


class NotFiniteError(RunError):
    """Raised on all ranks at the same step."""


def guarded_step(
    args: Namespace, optimizer: Any, loss: Tensor | None, batch_size: int
) -> tuple[bool, float, int | None, str | None]:
    """What `optimizer.step` returns, and why the step was skipped. `loss` is this rank's, if it has one.

    The norms of spikes join `args.recent_grad_norms` too. The median ignores a few, and follows a lasting
    rise within half the window, so skipping cannot go on for ever.
    """
    factor, recent = args.skip_spikes_above, args.recent_grad_norms
    usual = median(recent) if factor and len(recent) >= _LEAST_HISTORY else 0
    first = args.consumed_train_samples
    finding = f"iteration {args.iteration + 1} (samples {first} to {first + batch_size - 1}): step skipped"
    try:
        applied, norm, zeros = optimizer.step(max_grad_norm=factor * usual if usual else None, loss=loss)
    except comm.CollectiveError:
        raise
    except RunError:
        raise NotFiniteError(
            f"{finding}, as {_what_is_not_finite(args, optimizer, loss)}. "
            "To go on after such steps, pass --no-check-for-nan-in-loss-and-grad."
        ) from None
    if isfinite(norm):
        args.recent_grad_norms = [*recent, norm][-_WINDOW:] if factor else []
        cause = (
            None if applied else f"the gradient norm has a spike: {norm:.4g} against a median of {usual:.4g}"
        )
    else:
        cause = _what_is_not_finite(args, optimizer, loss)
    return applied, norm, zeros, cause and f"{finding}, as {cause}."


def _what_is_not_finite(args: Namespace, optimizer: Any, loss: Tensor | None) -> str | None:
    """None for an overflow, which is how a dynamic loss scale finds its level."""
    finite = comm.all_gather_objects(loss is None or bool(loss.isfinite().all()), comm.world())
    if all(finite) and args.fp16 and not args.loss_scale:
        return None
    causes = []
    if ranks := [rank for rank, is_finite in enumerate(finite) if not is_finite]:
        causes.append(f"the loss is not finite on {rank_names(ranks)}")
    if places := optimizer._non_finite_places():
        causes.append(f"the gradient is not finite in {places}")
    return " and ".join(causes) or "the gradient's norm is not finite"
