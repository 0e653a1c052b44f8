"""What the trainer says when a device runs out of memory."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megatron.core._base.errors import RunError
from megatron.training._flags.args import Args
from megatron.training._plan import devices, report
from megatron.training._plan.plan import Plan
from megatron.training._plan.run import Run
from megatron.training.global_vars import get_tokenizer

_CPU_ALLOCATOR = "DefaultCPUAllocator"
"""Torch reports it as a plain RuntimeError."""
_WORTHWHILE = 0.8
"""Of the planned peak: what a change must get below, if the run failed although the plan fits."""


@contextmanager
def explained(args: Args) -> Iterator[None]:
    """Follow an out-of-memory error inside with the plan, and with the changes that would fit."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and _CPU_ALLOCATOR not in str(error):
            raise
        traceback.clear_frames(error.__traceback__)  # They hold the tensors of the failed step.
        raise RunError(f"out of memory. {error}\n{_explain(_plan(args))}") from error


def require_room(args: Args) -> None:
    """Refuse a run on a CPU whose state alone does not fit.

    A CPU's allocator grants more than the machine has, and the process is then killed without a word.
    """
    if torch.cuda.is_available() or args.skip_train:
        return
    plan = _plan(args)
    least = min(map(sum, plan.states))
    if least > plan.run.device.memory:
        raise RunError(
            f"out of memory. Weights, gradients and optimizer state alone take {report.size(least)} on each "
            f"rank, which has {report.size(plan.run.device.memory)}.\n{_explain(plan)}"
        )


def _plan(args: Args) -> Plan:
    run = Run(args, get_tokenizer().vocab_size, devices.in_use())
    # The trainer has filled in a padding that would not suit other layouts.
    return Plan(run if "padded_vocab_size" in args._line.given else run.changed(padded_vocab_size=None))


def _explain(plan: Plan) -> str:
    lines = [
        "The plan for these flags, as `megatron plan` prints it:",
        report.describe(plan, report.facts(plan)),
    ]
    if plan.schedule.paired:  # Across nodes, the user may never have asked for that.
        lines.append(
            "Paired passes hold more activations; --no-overlap-moe-expert-parallel-comm turns them off."
        )
    budget = plan.run.device.usable_memory
    if plan.fits:
        budget = int(_WORTHWHILE * plan.peak)
        uneven = "routing that favours this rank (see the worst case above), " if plan.run.has_experts else ""
        lines.append(
            f"The plan expected this run to fit. Look for {uneven}other processes on the device, or a limit "
            f"on this one's memory. The changes below aim for {report.size(budget)}."
        )
    return "\n".join([*lines, report.describe_changes(plan.run, report.changes_that_fit(plan, budget))])
