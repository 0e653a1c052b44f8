"""Steps that must not be applied: those that are not finite and, on request, spikes."""

from math import isfinite
from statistics import median

from torch import Tensor

from megatron.core._base.errors import RunError
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer._not_finite import NotFiniteError, skipped
from megatron.training._flags.args import Args
from megatron.training._monitor.records import Step

_WINDOW = 32
_LEAST_HISTORY = 5
_MOST_BAD_STEPS, _MOST_BAD_STEPS_AT_THE_END = 10, 3
_MOST_OVERFLOWS = 100
"""A dynamic loss scale falls from 2^32 to 1 in about a third as many."""


class BrokenWeightsError(RunError):
    """All ranks raise it."""


class Skips:
    """Counts the latest steps whose gradient was not finite, and ends a run that takes no others."""

    def __init__(self) -> None:
        self._in_a_row = self._with_a_cause = 0

    @property
    def may_be_broken(self) -> bool:
        return self._with_a_cause > 0

    def add(self, step: Step, is_last: bool) -> None:
        if step.grad_norm is None or isfinite(step.grad_norm):
            self._in_a_row = self._with_a_cause = 0
            return
        self._in_a_row += 1
        self._with_a_cause += step.finding is not None
        most = _MOST_BAD_STEPS_AT_THE_END if is_last else _MOST_BAD_STEPS
        if self._with_a_cause >= most or self._in_a_row >= _MOST_OVERFLOWS:
            raise BrokenWeightsError(
                f"The {self._in_a_row} steps up to iteration {step.iteration} were all skipped, as their "
                "loss or gradient is not finite. No checkpoint was deleted since. Resume from an earlier "
                "one with --ckpt-step, and a lower --lr."
            )


def require_finite_weights(optimizer: MegatronOptimizer, iteration: int) -> None:
    if not isfinite(optimizer.params_norm()):
        raise BrokenWeightsError(
            f"The weights have overflowed by iteration {iteration}, so they are not saved. Resume from the "
            "last checkpoint, with a lower --lr."
        )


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
