"""Megatron's process-wide batch-size calculator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core._step.batch_schedule import BatchSchedule

__all__ = [
    "destroy_num_microbatches_calculator",
    "get_current_global_batch_size",
    "get_current_running_global_batch_size",
    "get_micro_batch_size",
    "get_num_microbatches",
    "init_num_microbatches_calculator",
    "reconfigure_num_microbatches_calculator",
    "unset_num_microbatches_calculator",
    "update_num_microbatches",
]


@dataclass
class _Calculator:
    schedule: BatchSchedule | None = None
    consumed: int = 0


_calculator = _Calculator()


def init_num_microbatches_calculator(
    rank: int = 0,
    rampup_batch_size: Sequence[int] | None = None,
    global_batch_size: int | None = None,
    micro_batch_size: int = 1,
    data_parallel_size: int = 1,
    decrease_batch_size_if_needed: bool = False,
    step_batch_size_schedule: str | None = None,
    seq_length: int | None = None,
) -> None:
    """Set this process's batch size, or its schedule, and start at 0 samples. `rank` has no effect.

    Unlike Megatron 0.19, which ignores `rampup_batch_size`, this ramps up as its earlier releases did.
    """
    if _calculator.schedule is not None:
        raise UserError("A calculator already exists; call destroy_num_microbatches_calculator() first.")
    _calculator.consumed = 0
    _calculator.schedule = BatchSchedule(
        micro_batch_size,
        data_parallel_size,
        global_batch_size,
        rampup_batch_size,
        step_batch_size_schedule,
        seq_length,
        decrease_batch_size_if_needed,
    )


def destroy_num_microbatches_calculator() -> None:
    """Forget the batch size, so that `init_num_microbatches_calculator` can be called again."""
    _calculator.schedule = None


unset_num_microbatches_calculator = destroy_num_microbatches_calculator


def reconfigure_num_microbatches_calculator(*args: Any, **kwargs: Any) -> None:
    """Replace the calculator, if any. It takes the arguments of `init_num_microbatches_calculator`."""
    destroy_num_microbatches_calculator()
    init_num_microbatches_calculator(*args, **kwargs)


def update_num_microbatches(
    consumed_samples: int, consistency_check: bool = True, verbose: bool = False
) -> None:
    """Move the schedule to `consumed_samples`. The switches have no effect: all sizes were checked before."""
    _schedule()
    _calculator.consumed = consumed_samples


def get_num_microbatches() -> int:
    """Return how many micro-batches each data-parallel rank runs in the current step."""
    return _schedule().microbatches(_calculator.consumed)


def get_micro_batch_size() -> int:
    """Return the number of samples in a micro-batch."""
    return _schedule().micro_batch_size


def get_current_global_batch_size() -> int:
    """Return the global batch size that the schedule asks for in the current step."""
    return _schedule().nominal(_calculator.consumed)


def get_current_running_global_batch_size() -> int:
    """Return the global batch size after `decrease_batch_size_if_needed` has rounded it down."""
    return _schedule().running(_calculator.consumed)


def _schedule() -> BatchSchedule:
    if _calculator.schedule is None:
        raise UserError("There is no batch size yet; call init_num_microbatches_calculator() first.")
    return _calculator.schedule
