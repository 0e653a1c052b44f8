"""What is known about one step, its line in the metrics file, and its scalars."""

from dataclasses import dataclass, field
from math import ceil, isfinite
from typing import Any

import numpy as np
from torch import Tensor

from megatron.training._flags.args import Args
from megatron.training._monitor import routers, timings
from megatron.training._monitor.monitor import Diagnosis
from megatron.training._monitor.totals import Totals

_NUMBERS_FOR_A_STEP = 1024


@dataclass(kw_only=True)
class Step:
    iteration: int
    consumed_samples: int
    batch_size: int
    totals: Totals
    applied: bool
    learning_rate: float
    """For the next step, as in Megatron's log."""
    loss_scale: Tensor
    grad_norm: float | None
    num_zeros: int | None
    finding: str | None = None
    """Why it was not applied."""
    params_norm: float | None = None
    seconds: float = 0.0
    values: dict[str, float] = field(default_factory=dict)
    """The losses and the metrics' means over layers, once `totals` have been read."""
    health: dict[str, float] = field(default_factory=dict)
    """Of the routers, by then too."""
    own: dict[str, float] = field(default_factory=dict)
    """The means over layers of what a user's router gave to `add_loss` and `add_metric`, likewise."""

    @property
    def is_finite(self) -> bool:
        """Say whether the losses and the gradient were finite.

        An overflow under a dynamic loss scale is routine: it has no finding, and does not count.
        """
        if self.finding and self.grad_norm is not None and not isfinite(self.grad_norm):
            return False
        return all(isfinite(value) for value in self.values.values())


def of_step(step: Step) -> dict[str, Any]:
    """Collect the step's numbers for the metrics file."""
    first = step.consumed_samples - step.batch_size
    record = {
        "consumed samples": step.consumed_samples,
        **step.values,
        "learning rate": step.learning_rate,
        "loss scale": float(step.loss_scale),
        "grad norm": step.grad_norm,
        "num zeros": step.num_zeros,
        "params norm": step.params_norm,
        "applied": step.applied,
        "skipped samples": None if step.applied else [first, step.consumed_samples - 1],
        "seconds": step.seconds,
        **step.health,
        **step.own,
    }
    return {name: value for name, value in record.items() if value is not None}


def start(args: Args, flops_per_sample: float) -> dict[str, float]:
    """Say how much training came before this job, and what each of its samples adds."""
    samples = args.consumed_train_samples
    return {
        "samples": samples,
        "tokens": samples * args.seq_length + args._recorded.get("extra_tokens", 0),
        "flops": args._resumed.get("flops", 0),
        "flops per sample": flops_per_sample,
    }


def scalars(step: Step) -> dict[str, float]:
    """Collect the step's numbers under Megatron's names for TensorBoard and W&B."""
    named = {
        "learning-rate": step.learning_rate,
        "batch-size": step.batch_size,
        "loss-scale": float(step.loss_scale),
        "grad-norm": step.grad_norm,
        "num-zeros": step.num_zeros,
        "params-norm": step.params_norm,
    }
    known = {name: value for name, value in named.items() if value is not None}
    return step.values | step.health | step.own | known


def by_layer(found: Diagnosis) -> dict[str, dict[int, float]]:
    """Collect the routers' health by name and layer."""
    return {
        name: dict(zip(found.layers, x.round(4).tolist(), strict=True)) for name, x in found.health.items()
    }


def tables(found: Diagnosis, expert_ranks: int, steps_so_far: int) -> dict[str, Any]:
    """Collect what grows with the ranks or the experts. Large tables come only every so many steps."""
    record: dict[str, Any] = {}
    seconds, load = found.seconds, found.expert_load
    if _is_due(seconds[..., : timings.HIDDEN], steps_so_far):  # Few phases hide anything.
        by_kind = seconds.T.astype(np.float64).round(6).tolist()
        record["time"] = {
            kind: {phase: ranks for phase, ranks in zip(timings.PHASES, rows, strict=True) if any(ranks)}
            for kind, rows in zip(timings.KINDS, by_kind, strict=True)
        }
    if load.size and _is_due(load, steps_so_far):
        for name, table in (("expert load", load), ("rank load", routers.rank_load(load, expert_ranks))):
            record[name] = dict(zip(found.layers, table.tolist(), strict=True))
    return record


def _is_due(table: np.ndarray, steps_so_far: int) -> bool:
    interval = ceil(table.size / _NUMBERS_FOR_A_STEP)
    return steps_so_far % interval == 0
