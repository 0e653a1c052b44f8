"""Turns this process into one with a GPU, for good."""

import importlib
import importlib.util
import threading
from contextlib import contextmanager
from dataclasses import dataclass

from support.rehearsal import atomics, budget, calls, card, faults, kernels, operations
from support.rehearsal.nccl import Nccl


@dataclass(frozen=True)
class Settings:
    capability: tuple[int, int] = (9, 0)
    atomics_seed: int = 0
    limits_waits: bool = True
    """Whether a training step fails if it waits for the device more often than the manual says."""


@contextmanager
def rehearsed(settings, folder):
    """`folder` is new, and the same on all ranks."""
    card.install(settings.capability)
    atomics.seed(settings.atomics_seed)
    kernels.install()
    budget.install(settings.limits_waits)
    if importlib.util.find_spec("support.flash"):
        importlib.import_module("support.flash").install()
    calls.install()
    _observe_new_threads()
    nccl = Nccl(folder)
    try:
        with calls.Calls(), operations.Operations():
            yield
    finally:
        faults.raise_any()
    nccl.finish()


def _observe_new_threads():
    """Torch's modes belong to a thread."""
    start = threading.Thread.start

    def observed_start(thread):
        run = thread.run

        def observed_run():
            with calls.Calls(), operations.Operations():
                run()

        thread.run = observed_run
        start(thread)

    threading.Thread.start = observed_start
