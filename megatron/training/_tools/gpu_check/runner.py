"""Each task runs in its own process, so that a hang or an illegal access costs only that task."""

import json
import multiprocessing
import os
import signal
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

Record = dict[str, Any]
"""One line of the results. If it has a verdict, that is `ok`."""
Task = tuple[Callable[..., Iterator[Record]], Record]
"""A function of the `Setup`, and its other arguments, which also label its records."""


@dataclass(frozen=True)
class Setup:
    device: torch.device
    backends: Sequence[str]
    folder: str
    """For scratch files."""

    @property
    def toy(self) -> bool:
        return self.device.type == "cpu"


class Runner:
    def __init__(self, output: Path, seconds: float) -> None:
        self.records: list[Record] = []
        self._output, self._seconds, self._deadline = output, seconds, time.monotonic() + seconds
        self._context = multiprocessing.get_context("forkserver")
        self._save()

    def stage(self, name: str, setup: Setup, tasks: Sequence[Task], together: bool = False) -> None:
        """Tasks run `together` where starting and compiling take most of their time."""
        print(f"\n{name}", flush=True)
        started = (self._start(setup, task) for task in tasks)
        for (_, labels), running in zip(tasks, list(started) if together else started, strict=True):
            for record in self._results(*running):
                line = labels | record
                self.records.append({"stage": name} | line)
                self._save()
                print(_row(line), flush=True)

    def _start(self, setup: Setup, task: Task) -> tuple[Any, Connection, float]:
        reader, writer = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_work, args=(setup, task, writer), daemon=True)
        process.start()
        writer.close()
        return process, reader, min(self._deadline, time.monotonic() + self._seconds / 3)

    def _results(self, process: Any, reader: Connection, deadline: float) -> Iterator[Record]:
        try:
            while reader.poll(max(deadline - time.monotonic(), 0)):
                if (record := reader.recv()) is None:
                    return
                yield record
            if deadline < self._deadline:
                yield {"ok": False, "problem": "it hung, or needs more --minutes"}
            else:
                yield {"skipped": "the time is up; --minutes gives more"}
        except EOFError:
            process.join(10)
            yield {"ok": False, "problem": f"its process died with status {process.exitcode}"}
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join(30)

    def _save(self) -> None:
        self._output.write_text(json.dumps(self.records, indent=1) + "\n")


def _work(setup: Setup, task: Task, results: Connection) -> None:
    os.setpgid(0, 0)  # So that whatever it starts ends with it.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton|numpy")
    try:
        for record in task[0](setup, **task[1]):
            results.send(record)
    except torch.OutOfMemoryError:
        results.send({"skipped": "it does not fit this GPU's memory"})
    except Exception as error:
        problem = f"{type(error).__name__}: {error}".splitlines()[0]
        results.send({"ok": False, "problem": problem, "traceback": traceback.format_exc()})
    results.send(None)


def _row(record: Record) -> str:
    verdict = {True: "ok", False: "FAILED", None: ""}[record.get("ok")]
    labels = [f"{record[key]:<20}" for key in ("shape", "backend", "case") if key in record]
    hidden = "shape", "backend", "case", "ok", "traceback", "kernels"
    values = [
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key}: {value}"
        for key, value in record.items()
        if key not in hidden and value is not None
    ]
    return f"  {verdict:<7}{' '.join([*labels, ' | '.join(values)])}".rstrip()
