"""The table that compares runs: the flags that differ, and then the results."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from statistics import fmean, median
from types import SimpleNamespace
from typing import Any, NamedTuple

from megatron._report import text
from megatron._report.history import History
from megatron.core._base.options import Option, options
from megatron.core._base.roles import Role
from megatron.training._checkpoint import saved_flags
from megatron.training._flags.args import FLAG_GROUPS
from megatron.training._monitor import metrics_file

_LAST_STEPS = 10
_LONGEST_VALUE = 60
_OF_VALIDATION = {"valid_data_path", "eval_iters", "full_validation", "multiple_validation_sets"}
"""Their role is operation, but validation losses cannot be compared without them."""
_SOURCES = ("load", "pretrained_checkpoint")
_ROUTER_HEALTH = {"max over mean load": ".2f", "rank imbalance": ".2f", "dropped share": ".2%"}


class Row(NamedTuple):
    name: str
    cells: list[str]
    best: tuple[int, ...] = ()
    """The runs with the best value, if there are others with a worse one."""


class Table(NamedTuple):
    runs: list[str]
    flags: list[Row]
    results: list[Row]

    def lines(self) -> Iterator[str]:
        gap = [Row("", [""] * len(self.runs))] if self.flags else []
        rows = [Row("run", self.runs), *self.flags, *gap, *self.results]
        return text.table([[row.name, *row.cells] for row in rows])


def of(runs: Sequence[History]) -> Table:
    results = [row for row in _results(runs) if set(row.cells) != {text.ABSENT}]
    return Table(short_names([run.name for run in runs]), list(_differing_flags(runs)), results)


def short_names(paths: Sequence[str]) -> list[str]:
    """Drop the folders that all have in common."""
    parts = [Path(path.removesuffix(f"/{metrics_file.NAME}")).parts for path in paths]
    shared = min(_length_alike(parts), min(map(len, parts)) - 1)
    names = [str(Path(*own[max(shared, 0) :])) for own in parts]
    return names if len(set(names)) == len(names) > 1 else list(paths)


def _length_alike(sequences: Sequence[Sequence[str]]) -> int:
    """Count the items with which all of them begin."""
    differing = (n for n, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
    return next(differing, min(map(len, sequences)))


def _results(runs: Sequence[History]) -> Iterator[Row]:
    def values(name: str) -> list[list[float]]:
        return [list(run.series.get(name, {}).values()) for run in runs]

    for name, axis, style in (
        ("steps", "steps", ",.0f"),
        ("tokens", "tokens", ",.0f"),
        ("FLOPs", "flops", ".3g"),
    ):
        yield _row(name, [max(run.progress.places[axis].values(), default=None) for run in runs], style)
    losses = values("lm loss")
    yield _row("training loss", [x[-1] if x else None for x in losses], ".4f", best=min)
    means = [fmean(x[-_LAST_STEPS:]) if x else None for x in losses]
    yield _row(f"mean of its last {_LAST_STEPS} steps", means, ".4f", best=min)
    for name in dict.fromkeys(name for run in runs for name in run.evaluations):
        yield _evaluation(name, runs)
    for name, style in (("tokens per second", ",.0f"), ("MFU (%)", ".3g")):
        yield _row(name, [median(x) if x else None for x in values(name)], style, best=max)
    for name, style in _ROUTER_HEALTH.items():
        last = [x[-1] if x else None for x in values(name)]
        if name == "max over mean load" or set(last) - {None, 0, 1}:
            yield _row(name, last, style, best=min)
    yield _row("findings", [len(run.findings) for run in runs], ",")


def _row(name: str, values: Sequence[float | None], style: str, best: Any = None) -> Row:
    cells = [text.ABSENT if value is None else format(value, style) for value in values]
    finite = [value for value in values if value is not None and math.isfinite(value)]
    if not (best and finite) or len(set(cells) - {text.ABSENT}) < 2:
        return Row(name, cells)
    return Row(name, cells, tuple(n for n, cell in enumerate(cells) if cell == format(best(finite), style)))


def _evaluation(name: str, runs: Sequence[History]) -> Row:
    """Give each run's last loss on one set. A loss from before the run's last step says so."""
    losses = [run.evaluations.get(name, {}) for run in runs]
    row = _row(name, [loss[max(loss)] if loss else None for loss in losses], ".4f", best=min)
    for number, (run, loss) in enumerate(zip(runs, losses, strict=True)):
        if loss and max(loss) < max(run.progress.places["steps"]):
            row.cells[number] += f" at step {max(loss):,}"
    return row


def _differing_flags(runs: Sequence[History]) -> Iterator[Row]:
    jobs = [[SimpleNamespace(**flags) for flags in map(_completed, run.jobs)] for run in runs]
    for field, declared in options(*FLAG_GROUPS):
        is_shown = declared.role not in (Role.OPERATION, Role.SPELLING) or field.name in _OF_VALIDATION
        if is_shown and field.name not in (*_SOURCES, "padded_vocab_size"):
            values = [
                [x for job in own if (x := _value(job, field.name, declared)) is not None] for own in jobs
            ]
            yield from _if_differing(declared.flags[0], values)
    yield from _if_differing("started from", [[_source(run.jobs[0])] if run.jobs else [] for run in runs])


def _completed(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Give the flags that are newer than the file their defaults. A derived one's value is not known."""
    newer = {field.name: field.default for field, declared in options(*FLAG_GROUPS) if not declared.derive}
    return {**newer, **flags}


def _value(job: SimpleNamespace, name: str, declared: Option) -> str | None:
    """Spell it, or give None if the job did not read the flag or the file does not tell."""
    with suppress(AttributeError, TypeError):  # The file lacks a flag that decides it.
        if not declared.is_read(job):
            return None
    if not hasattr(job, name):
        return None
    value = getattr(job, name)
    if declared.role is Role.TOKENIZER and re.fullmatch(r"iter_\d+", Path(str(value)).parent.name):
        return None  # It is a checkpoint's copy.
    if isinstance(value, bool):
        return "no" if value == saved_flags.DEFAULTS[name] else "yes"
    items = value if isinstance(value, list) else ["none" if value is None else value]
    return " ".join(f"{item:.12g}" if isinstance(item, float) else str(item) for item in items)


def _source(flags: Mapping[str, Any]) -> str:
    """Name the checkpoint of another run with which this one began."""
    own = os.path.normpath(flags.get("save") or "")
    others = (flags[name] for name in _SOURCES if flags.get(name) and os.path.normpath(flags[name]) != own)
    return next(others, "none")


def _if_differing(name: str, by_run: Sequence[Sequence[str]]) -> Iterator[Row]:
    """Yield a row, unless all runs agree.

    A run has a value for each of its jobs, and shows them all if a resume changed it.
    """
    changes = [[value for value, _ in groupby(values)] for values in by_run]
    cells = [", then ".join(values) for values in changes]
    if len(kinds := [cell for cell in dict.fromkeys(cells) if cell]) > 1:
        shown = dict(zip(kinds, _shortened(kinds), strict=True))
        yield Row(name, [shown.get(cell, text.ABSENT) for cell in cells])


def _shortened(values: Sequence[str]) -> list[str]:
    """Keep the part in which the long ones begin to differ, as a blend may name thousands of files."""
    long = [value for value in values if len(value) > _LONGEST_VALUE]
    alike, parts = _length_alike(long or values), []
    for value in values:
        start = max(min(alike - _LONGEST_VALUE // 2, len(value) - _LONGEST_VALUE), 0)
        end = start + _LONGEST_VALUE
        parts.append(("..." if start else "") + value[start:end] + ("..." if end < len(value) else ""))
    if len(set(parts)) == len(parts):
        return parts
    return [f"{part} (variant {number})" for number, part in enumerate(parts, 1)]
