"""Each task runs in its own process, so that a hang or an illegal access costs only that task."""

import json
import multiprocessing
import os
import signal
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from megatron.core._base.drafts import replacing

Record = dict[str, Any]
"""One line of the results. If it has a verdict, that is `ok`."""
Task = tuple[Callable[..., Iterator[Record]], Record]
"""A function of the `Setup`, and its other arguments, which also label its records."""
_LABELS = "shape", "operation", "backend", "case"


@dataclass(frozen=True)
class Setup:
    device: torch.device
    backends: Sequence[str]
    """Of the experts."""
    folder: str
    """For scratch files."""
    toy: bool
    """Whether the sizes are small enough for Triton's interpreter."""


@dataclass
class _Running:
    labels: Record
    process: Any
    results: Connection
    last_heard: float


class Runner:
    """A task has hung if it reports nothing for `patience` seconds. None runs past the `seconds` of all."""

    def __init__(self, output: Path, seconds: float, patience: float) -> None:
        self.records: list[Record] = []
        self._output = output
        self._patience = patience
        self._deadline = time.monotonic() + seconds
        self._context = multiprocessing.get_context("forkserver")
        self._save()

    def stage(self, name: str, setup: Setup, tasks: Sequence[Task], at_once: int = 1) -> None:
        """Run the tasks, several `at_once` where starting and compiling take most of their time."""
        print(f"\n{name}", flush=True)
        waiting, running = deque(tasks), list[_Running]()
        try:
            while (waiting or running) and time.monotonic() < self._deadline:
                while waiting and len(running) < at_once:
                    running.append(self._start(setup, waiting.popleft()))
                limit = min(self._deadline, min(task.last_heard for task in running) + self._patience)
                wait([task.results for task in running], max(limit - time.monotonic(), 0))
                for task in list(running):
                    if self._has_ended(name, task):
                        running.remove(task)
                        _stop(task)
        finally:
            for task in running:
                _stop(task)
        unfinished = [task.labels for task in running] + [labels for _, labels in waiting]
        for labels in unfinished:
            self.add(name, labels | {"skipped": "the time is up; --minutes gives more"})

    def add(self, stage: str, record: Record) -> None:
        self.records.append({"stage": stage} | record)
        self._save()
        print(_row(record), flush=True)

    def _start(self, setup: Setup, task: Task) -> _Running:
        reader, writer = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_work, args=(setup, task, writer), daemon=True)
        process.start()
        writer.close()
        _, labels = task
        return _Running(labels, process, reader, time.monotonic())

    def _has_ended(self, stage: str, task: _Running) -> bool:
        """Note the task's next record, if one has come, and say whether the task has ended."""
        if not task.results.poll():
            has_hung = time.monotonic() - task.last_heard >= self._patience
            if has_hung:
                self.add(stage, task.labels | {"ok": False, "problem": "it hung, or needs more --minutes"})
            return has_hung
        try:
            record = task.results.recv()
        except EOFError:
            task.process.join(10)
            problem = f"its process died with status {task.process.exitcode}"
            self.add(stage, task.labels | {"ok": False, "problem": problem})
            return True
        if record is not None:
            task.last_heard = time.monotonic()
            self.add(stage, task.labels | record)
        return record is None

    def _save(self) -> None:
        """Write the records whole or not at all, since the machine may be taken away at any moment."""
        with replacing(self._output) as file:
            file.write(json.dumps(self.records, indent=1).encode() + b"\n")


def _stop(task: _Running) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(task.process.pid, signal.SIGKILL)
    task.process.kill()
    task.process.join(30)
    task.results.close()


def _work(setup: Setup, task: Task, results: Connection) -> None:
    os.setpgid(0, 0)  # So that whatever it starts ends with it.
    if setup.folder:  # Empty caches at first, as on a user's first start.
        os.environ["MEGATRON_PROOF_CACHE"] = os.path.join(setup.folder, "proofs")
        os.environ["TRITON_CACHE_DIR"] = os.path.join(setup.folder, "triton")
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton|numpy")
    function, arguments = task
    try:
        for record in function(setup, **arguments):
            results.send(record)
    except torch.OutOfMemoryError:
        results.send({"skipped": "it does not fit this GPU's memory"})
    except Exception as error:
        problem = f"{type(error).__name__}: {error}".splitlines()[0]
        results.send({"ok": False, "problem": problem, "traceback": traceback.format_exc()})
    results.send(None)


def _row(record: Record) -> str:
    verdict = {True: "ok", False: "FAILED", None: ""}[record.get("ok")]
    labels = [f"{record[key]:<20}" for key in _LABELS if record.get(key)]
    hidden = *_LABELS, "ok", "traceback", "kernels"
    values = [
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key}: {value}"
        for key, value in record.items()
        if key not in hidden and value is not None
    ]
    return f"  {verdict:<7}{' '.join([*labels, ' | '.join(values)])}".rstrip()
