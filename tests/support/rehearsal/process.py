"""Turns this process into one with a GPU, for good."""

import hashlib
import json
import os
import sys
import threading
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from pkgutil import resolve_name

from megatron.core._kernels._proof import prover
from support import flash
from support.rehearsal import atomics, budget, calls, card, faults, graphs, kernels, operations
from support.rehearsal.nccl import Nccl

_PROVING_MODULE = "megatron.core._kernels._proof.child"


@dataclass(frozen=True)
class Settings:
    capability: tuple[int, int] = (9, 0)
    atomics_seed: int = 0
    limits_waits: bool = True
    """Whether a training step fails if it waits for the device more often than the manual says."""
    prepare_proofs: str | None = None
    """A "module:function" that each process for proofs calls first. Verdicts then end with the launch."""

    def command(self, folder, module):
        """Python's arguments to run a module under these settings."""
        return ["-m", "support.rehearsal", json.dumps(asdict(self)), str(folder), module]


@contextmanager
def rehearsed(settings, folder):
    """`folder` is new, and the same on all ranks."""
    card.install(settings.capability)
    atomics.seed(settings.atomics_seed)
    kernels.install()
    graphs.install()
    budget.install(settings.limits_waits)
    flash.install()
    calls.install()
    _rehearse_proofs(settings, folder)
    _observe_new_threads()
    nccl = Nccl(folder)
    try:
        with calls.Calls(), operations.Operations():
            yield
    finally:
        faults.raise_any()
    nccl.finish()


def _rehearse_proofs(settings, folder):
    prover.CHILD[1:] = ["-P", *settings.command(folder, _PROVING_MODULE)]
    cache = Path(folder, "proofs") if settings.prepare_proofs else _shared_proofs()
    os.environ["MEGATRON_PROOF_CACHE"] = str(cache)
    if settings.prepare_proofs and sys.argv[0] == _PROVING_MODULE:
        resolve_name(settings.prepare_proofs)()


def _shared_proofs():
    """For all tests. The product keys a verdict by its own source, and this name adds the rehearsal's."""
    sources = sorted([*Path(__file__).parent.glob("*.py"), Path(flash.__file__)])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return Path(__file__).parents[3] / ".pytest_cache" / "rehearsed-proofs" / digest[:16]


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
