"""Verdicts on kernels: from the cache, or from a child process, whose crash or hang costs only one kernel."""

import json
import logging
import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import cache as once
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, NamedTuple

import torch

from megatron.core._base.errors import UserError
from megatron.core._kernels._proof import cache
from megatron.core._kernels._proof.cache import Verdict
from megatron.core._kernels._proof.case import Case, Workload
from megatron.core._kernels._proof.comparison import as_refusal, fault

# Not `multiprocessing`, which would run the user's script again in the child.
CHILD = [sys.executable, "-P", "-m", f"{__package__}.child"]
_DEFAULT_SECONDS = 180
_SECONDS_TO_DIE = 10


class Job(NamedTuple):
    case: Case
    kernel: str


class Outcome(NamedTuple):
    problem: str | None
    was_cached: bool = False


def seconds_allowed() -> float:
    """Return the time for the child to start, and then for each kernel to compile and run its trials."""
    given = os.environ.get("MEGATRON_PROOF_SECONDS") or _DEFAULT_SECONDS
    with suppress(ValueError):
        if 0 < float(given) < math.inf:
            return float(given)
    raise UserError(f"MEGATRON_PROOF_SECONDS is {given!r}; give a number of seconds above 0, or unset it.")


def prove(jobs: Sequence[Job], device: torch.device, workload: Workload) -> list[Outcome]:
    """Say whether each kernel is right on this device."""
    if device.type == "cpu":  # There is no context to spoil, and only a kernel asked for by name comes here.
        faults = [fault(job.case, job.kernel, device, workload) for job in jobs]
        return [Outcome(as_refusal(found)) for found in faults]
    places = {job: cache.place(job.case, job.kernel, device, workload) for job in jobs}
    outcomes = {}
    for job, place in places.items():
        if kept := cache.read(place):
            outcomes[job] = Outcome(kept.problem, was_cached=True)
    for _ in jobs:  # Each child gives at least one verdict.
        if waiting := [job for job in places if job not in outcomes]:
            for job, verdict in zip(waiting, list(_ask_a_child(waiting, device, workload)), strict=False):
                outcomes[job] = Outcome(verdict.problem)
                _keep(places[job], verdict)
    return [outcomes[job] for job in jobs]


def _keep(place: Path, verdict: Verdict) -> None:
    try:
        if verdict.lasts:
            cache.write(place, verdict)
    except OSError as error:
        _warn_of_the_cache(place.parent, error.strerror)


@once
def _warn_of_the_cache(folder: Path, reason: str | None) -> None:
    logging.getLogger("megatron").warning(
        f"The kernels' proofs cannot be kept in {folder} ({reason}), so every start repeats them. "
        "Set MEGATRON_PROOF_CACHE to a folder that can be written."
    )


def _ask_a_child(jobs: Sequence[Job], device: torch.device, workload: Workload) -> Iterator[Verdict]:
    """Yield the verdicts in order, up to the first failure."""
    seconds = seconds_allowed()
    described = [(job.case.to_json(), job.kernel) for job in jobs]
    request = {"device": str(device), "workload": workload, "seconds": seconds, "jobs": described}
    answers, childs_end = Pipe(duplex=False)
    with closing(answers), tempfile.TemporaryFile() as output:
        with closing(childs_end):
            child = _start(json.dumps(request), childs_end, output)
        try:
            if _listen(answers, seconds) is None:
                problem = f"the process for its proof did not start ({_end(child, output, seconds)})"
                yield from (Verdict(problem, lasts=False) for _ in jobs)
                return
            for _ in jobs:
                if (answer := _listen(answers, seconds)) is None:
                    yield Verdict(_end(child, output, seconds), lasts=False)
                    return
                verdict = Verdict(*json.loads(answer))
                yield verdict
                if verdict.problem:
                    return
        finally:
            _kill(child)


def _start(request: str, answers: Connection, output: IO[bytes]) -> subprocess.Popen[bytes]:
    with tempfile.TemporaryFile("w+") as source:
        source.write(request)
        source.seek(0)
        return subprocess.Popen(
            [*CHILD, str(answers.fileno())],
            stdin=source,
            stdout=output,
            stderr=output,
            pass_fds=[answers.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            process_group=0,
        )


def _listen(answers: Connection, seconds: float) -> bytes | None:
    """Wait for an answer. It is None if the child has died or takes too long."""
    with suppress(EOFError):
        if answers.poll(seconds):
            return answers.recv_bytes()
    return None


def _end(child: subprocess.Popen[bytes], output: IO[bytes], seconds: float) -> str:
    """Say why a child gave no answer."""
    try:
        status = child.wait(min(seconds, _SECONDS_TO_DIE))
    except subprocess.TimeoutExpired:
        return f"it hung, or needs more than MEGATRON_PROOF_SECONDS={seconds:g}"
    output.seek(0)
    last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2][:200]
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"it crashed with {cause}: {last_line}" if last_line else f"it crashed with {cause}"


def _kill(child: subprocess.Popen[bytes]) -> None:
    """Kill the child, with any compiler that it started."""
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        child.wait(_SECONDS_TO_DIE)
