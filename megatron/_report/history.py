"""A metrics file, reduced to what the report draws."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from megatron._report.progress import Progress
from megatron.core._base.errors import UserError
from megatron.training._monitor import metrics_file

_MOST_LOAD_TABLES = 400
VALIDATION, TEST = "validation loss", "test loss"


@dataclass
class History:
    name: str
    path: Path
    summary: str = ""
    findings: list[str] = field(default_factory=list)
    series: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    """Each number of a step's line by iteration. One that was not finite is NaN."""
    evaluations: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    """The loss on each validation set and on the test set, likewise."""
    jobs: list[dict[str, Any]] = field(default_factory=list)
    """The flags of the first job and of each resume."""
    progress: Progress = field(default_factory=Progress)
    seconds: dict[str, np.ndarray] = field(default_factory=dict)
    """By rank, summed over `timed_steps` of the latest layout: each phase's work, "moving" and "waiting"."""
    timed_steps: int = 0
    layers: list[int] = field(default_factory=list)
    loads: dict[int, np.ndarray] = field(default_factory=dict)
    """Load over the mean, [layers, experts], by iteration; thinned out evenly in a long run."""
    _loads_seen: int = 0
    _load_stride: int = 1

    def add(self, record: dict[str, Any]) -> None:
        iteration = record["iteration"]
        for name, value in record.items():
            if isinstance(value, int | float | None):
                self.series[name][iteration] = _number(value)
            elif isinstance(value, dict) and "lm loss" in value and (title := _evaluation_title(name)):
                self.evaluations[title][iteration] = _number(value["lm loss"])
        self.findings += map(str, record.get("findings", ()))
        if "run" in record:
            self.summary = str(record["run"]["summary"])
            if "flags" in record["run"]:
                self.jobs.append(dict(record["run"]["flags"]))
            self.progress.begin_job(record["run"])
        self.progress.add(iteration, record.get("consumed samples"))
        if "time" in record:
            self._add_time(record["time"], is_first="run" in record)
        if "expert load" in record:
            self._add_load(iteration, record["expert load"])

    def _add_time(self, kinds: dict[str, dict[str, list[float]]], is_first: bool) -> None:
        """Add a step's seconds to the sums. A job's first step is mostly warm-up, so it is left out."""
        rows = {phase: np.array(ranks, float) for phase, ranks in kinds["working"].items()}
        rows |= {kind: np.sum(list(kinds[kind].values()), 0) for kind in ("moving", "waiting") if kinds[kind]}
        if {len(row) for row in rows.values()} != {len(row) for row in self.seconds.values()}:
            self.seconds, self.timed_steps = {}, 0
        if not is_first:
            self.seconds |= {name: self.seconds.get(name, 0) + row for name, row in rows.items()}
            self.timed_steps += 1

    def _add_load(self, iteration: int, by_layer: dict[str, list[int]]) -> None:
        if (layers := [int(layer) for layer in by_layer]) != self.layers:
            self.layers, self.loads = layers, {}
        if self._loads_seen % self._load_stride == 0:
            load = np.array(list(by_layer.values()), float)
            self.loads[iteration] = load / load.mean(1, keepdims=True).clip(min=1e-9)
        self._loads_seen += 1
        if len(self.loads) > _MOST_LOAD_TABLES:
            self.loads = dict(list(self.loads.items())[::2])
            self._load_stride *= 2


def _number(value: float | None) -> float:
    return math.nan if value is None else float(value)


def _evaluation_title(key: str) -> str | None:
    if key.startswith("validation-"):
        return f"{VALIDATION}: {key.removeprefix('validation-')}"
    return {"validation": VALIDATION, "test": TEST}.get(key)


def load(name: str, path: Path) -> History:
    history = History(name, path)
    for number, record in metrics_file.read(path):
        try:
            history.add(record)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise metrics_file.not_metrics(path, number) from None
    if not history.series:
        raise UserError(f"{path} holds no steps yet; wait for the run's first log line.")
    return history
