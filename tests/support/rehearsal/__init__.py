"""Runs the product's CUDA and NCCL branches on CPU tensors and gloo ranks, with Triton interpreted.

    from support import rehearsal

    run = rehearsal.pretrain(TINY, MOCK, MOE, "--bf16", ranks=2)    # like support.trainer.pretrain
    run.column("lm loss"), run.launches, run.waits                  # also Triton's launches, and host reads
    results = rehearsal.launch(2, function, *args)                  # like support.ranks.launch

Inside, `torch.cuda.is_available()` is true, `torch.zeros(1, device="cuda").is_cuda` too, and the world is an
NCCL group. Both take the fields of `Settings` as keywords. In a rank, `waits.counted()` lists host reads,
`kernels.launches` counts Triton's launches, and `faults.expected(pattern)` surrounds a planted fault.

Not rehearsed: autocast, torch.compile, the allocator's figures, and autograd's own choice of
streams in backward.
"""

import tempfile
from collections import Counter
from dataclasses import dataclass

import torch

from support import flash, trainer
from support import ranks as forked
from support.rehearsal import budget, faults, kernels, waits
from support.rehearsal.process import Settings, rehearsed

__all__ = ["Run", "Settings", "faults", "kernels", "launch", "pretrain", "pretrain_each", "waits"]

_TIMEOUT = 280


@dataclass
class Run(trainer.Run):
    launches: Counter
    """Of Triton's kernels by name, on all ranks."""
    waits: list
    """By rank and step, the host's waits for the device."""
    attention: set
    """The CUDA operators of `support.flash` that were called, on any rank."""


def launch(world_size, function, *args, timeout=_TIMEOUT, **settings):
    """Run a module-level `function` on every rank, each on its own card, and return the results by rank."""
    return _launch(world_size, _on_own_card, (function, args), timeout, settings)


def pretrain_each(commands, ranks=1, prepare=None, check=True, timeout=_TIMEOUT, **settings):
    """Run several command lines, one after the other, on the same ranks. Each rank first calls `prepare`."""
    commands = [["pretrain", *trainer.words(*flags)] for flags in commands]
    runs = []
    for parts in zip(*_launch(ranks, _jobs, (commands, prepare), timeout, settings), strict=True):
        output = "".join(part.output for part in parts)
        status = max(part.status for part in parts)
        assert not (check and status), output
        launches = sum((part.launches for part in parts), Counter())
        attention = set().union(*(part.attention for part in parts))
        runs.append(Run(output, status, launches, [part.waits for part in parts], attention))
    return runs


def pretrain(*flags, **options):
    return pretrain_each([flags], **options)[0]


def _launch(world_size, function, args, timeout, settings):
    with tempfile.TemporaryDirectory() as folder:
        job = Settings(**settings), folder, function, args
        return forked.launch(world_size, _rank, *job, timeout=timeout)


def _rank(settings, folder, function, args):
    with rehearsed(settings, folder):
        return function(*args)


def _on_own_card(function, args):
    torch.cuda.set_device(torch.distributed.get_rank())
    return function(*args)


def _jobs(commands, prepare):
    if prepare:
        prepare()
    runs = []
    for argv in commands:
        run = trainer.run_here(argv)
        attention = {call.operator for call in flash.calls}
        runs.append(Run(run.output, run.status, kernels.launches.copy(), budget.steps.copy(), attention))
        for record in kernels.launches, budget.steps, flash.calls:
            record.clear()
    return runs
