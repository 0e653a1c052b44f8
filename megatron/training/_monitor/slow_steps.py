"""Whether a step was slow, and whose fault that was."""

from collections.abc import Sequence

import numpy as np

from megatron.core._base.wording import rank_names
from megatron.training._monitor.timings import HIDDEN, MOVING, PHASES, WAITING, WORKING

HISTORY = 50
"""Steps over which the median runs."""
_FACTOR = 3
_LEAST_EXCESS = 0.4
"""Seconds. Any busy machine has shorter hiccups."""


def alarm(earlier: Sequence[np.ndarray], step: np.ndarray) -> str | None:
    """Say what made `step` far slower than the `earlier` ones, if it was. Each is [ranks, phases, kinds]."""
    step = step[..., :HIDDEN]
    if not len(earlier) or step.sum((1, 2)).max() < _LEAST_EXCESS:
        return None
    history = np.stack(earlier)[..., :HIDDEN]
    totals = history.sum((2, 3))
    usual = np.quantile(totals.max(1), 0.5, method="lower")
    # A rank that ended the last step early waits for the rest now. That delay has been judged already.
    head_start = np.minimum(totals[-1].max() - totals[-1], step[..., WAITING].sum(1))
    seconds = (step.sum((1, 2)) - head_start).max()
    if seconds < max(_FACTOR * usual, usual + _LEAST_EXCESS):
        return None
    extra = step - np.quantile(history, 0.5, axis=0, method="lower")
    return f"{seconds:.2f} s against a median of {usual:.3f} s; {_cause(extra, seconds - usual)}"


def _cause(extra: np.ndarray, excess: float) -> str:
    """Say where the `excess` seconds went, from each rank's `extra` seconds [ranks, phases, kinds]."""
    working = extra[..., WORKING]
    phases = list(PHASES.values())
    rank = working.sum(1).argmax()
    if working[rank].sum() < max(excess / 4, extra[..., MOVING].sum(1).max()):
        blocked = (extra[..., WAITING] + extra[..., MOVING]).mean(0)
        return (
            f"no rank was late, but communication in {phases[blocked.argmax()]} took {blocked.max():.2f} s "
            "more than usual: suspect the link, or a process that was paused"
        )
    phase = working[rank].argmax()
    late = np.flatnonzero(working[:, phase] >= working[rank, phase] / 2).tolist()
    who = "every rank" if len(late) == len(extra) > 1 else rank_names(late)
    return f"{who} spent {working[rank, phase]:.2f} s more than usual in {phases[phase]}"
