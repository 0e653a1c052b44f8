"""Steps that must not be applied: those that are not finite and, on request, spikes."""

from math import isfinite
from statistics import median

from torch import Tensor

from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer._not_finite import NotFiniteError, skipped
from megatron.training._flags.args import Args

_WINDOW = 32
_LEAST_HISTORY = 5


def guarded_step(
    args: Args, optimizer: MegatronOptimizer, loss: Tensor | None, batch_size: int
) -> tuple[bool, float, int | None, str | None]:
    """Return what `optimizer.step` does, and why the step was skipped. `loss` is this rank's, if it has one.

    The norms of spikes join `args.recent_grad_norms` too. The median ignores a few, and follows a lasting
    rise within half the window, so skipping cannot go on for ever.
    """
    factor, recent = args.skip_spikes_above or 0, args.recent_grad_norms
    usual = median(recent) if factor and len(recent) >= _LEAST_HISTORY else 0
    first = args.consumed_train_samples
    step = f"iteration {args.iteration + 1} (samples {first} to {first + batch_size - 1})"
    try:
        applied, norm, zeros = optimizer.step(max_grad_norm=factor * usual if usual else None, loss=loss)
    except NotFiniteError as error:
        raise NotFiniteError(step, error.cause) from None

    cause = None
    if isfinite(norm):
        args.recent_grad_norms = [*recent, norm][-_WINDOW:] if factor else []
        if not applied:
            cause = f"the gradient norm has a spike: {norm:.4g} against a median of {usual:.4g}"
    else:
        cause = optimizer.what_is_not_finite(loss)
    finding = None if cause is None else skipped(step, cause)
    return applied, norm, zeros, finding
