"""What the trainer says when a device runs out of memory."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megatron.core._errors import RunError
from megatron.training._plan import devices, report
from megatron.training._plan.plan import Plan
from megatron.training._plan.run import Run
from megatron.training.global_vars import get_tokenizer

_CPU_ALLOCATOR = "DefaultCPUAllocator"
"""Torch reports it as a plain RuntimeError."""
_WORTHWHILE = 0.8
"""Of the planned peak: what a change must get below, if the run failed although the plan fits."""


@contextmanager
def explained(args: Namespace) -> Iterator[None]:
    """An out-of-memory error inside is followed by the plan, and by the changes that would fit."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and _CPU_ALLOCATOR not in str(error):
            raise
        cause = str(error)
    else:
        return
    # Outside the handler, whose traceback keeps the tensors of the failed step alive.
    raise RunError(f"out of memory. {cause}\n{_explain(args)}")


def _explain(args: Namespace) -> str:
    plan = Plan(Run(args, get_tokenizer().vocab_size, devices.in_use()))
    lines = [
        "The plan for these flags, as tools/plan.py prints it:",
        report.describe(plan, report.facts(plan)),
    ]
    budget = plan.run.device.usable_memory
    if plan.fits:
        budget = int(_WORTHWHILE * plan.peak)
        uneven = "routing that favours this rank (see the worst case above), " * bool(args.num_moe_experts)
        lines.append(
            f"The plan expected this run to fit. Look for {uneven}other processes on the device, or a limit "
            f"on this one's memory. The changes below aim for {report.size(budget)}."
        )
    return "\n".join([*lines, report.describe_changes(plan.run, report.changes_that_fit(plan, budget))])
