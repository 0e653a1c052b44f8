"""Chooses what the report shows. `page.html.jinja` lays it out."""

from collections.abc import Iterator, Sequence
from importlib import resources
from itertools import cycle
from statistics import median
from typing import NamedTuple

import jinja2

from megatron._report import charts
from megatron._report.history import History

_MOST_FINDINGS = 50


class _Column(NamedTuple):
    heading: str
    series: str
    format: str
    shows_median: bool = False
    """Otherwise it shows the last value."""

    def cell(self, run: History) -> str:
        values = list(run.series.get(self.series, {}).values())
        if not values:
            return "\N{EN DASH}"
        return format(median(values) if self.shows_median else values[-1], self.format)


_COLUMNS = (
    _Column("steps", "iteration", ",.0f"),
    _Column("last loss", "lm loss", ".4f"),
    _Column("validation loss", "validation loss", ".4f"),
    _Column("tokens per second", "tokens per second", ",.0f", shows_median=True),
    _Column("MFU (%)", "MFU (%)", ".3g", shows_median=True),
    _Column("max over mean load", "max over mean load", ".2f"),
)


class _Figure(NamedTuple):
    title: str
    note: str
    svg: str


class _Run(NamedTuple):
    name: str
    colour: str
    cells: list[str]
    findings: list[str]
    figures: list[_Figure]
    summary: list[tuple[str, str]]


def render(runs: Sequence[History]) -> str:
    template = jinja2.Template(
        resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return template.render(
        columns=_COLUMNS,
        comparisons=_comparisons(runs),
        runs=[_shown(run, colour) for run, colour in zip(runs, cycle(charts.COLOURS))],
        most_findings=_MOST_FINDINGS,
    )


def _shown(run: History, colour: str) -> _Run:
    rows = (line.partition(":") for line in run.summary.replace("\n ", " ").splitlines())
    return _Run(
        name=run.name,
        colour=colour,
        cells=[column.cell(run) for column in _COLUMNS],
        findings=[finding.removeprefix("warning: ") for finding in run.findings],
        figures=list(_details(run)),
        summary=[(name, text.strip()) for name, _, text in rows],
    )


def _comparisons(runs: Sequence[History]) -> Iterator[_Figure]:
    yield _Figure("Loss", "circles are validation", charts.curves(runs, "lm loss", dots="validation loss"))
    yield _Figure("Throughput", "tokens per second", charts.curves(runs, "tokens per second", from_zero=True))
    yield _Figure("Gradient norm", "before clipping", charts.curves(runs, "grad norm", from_zero=True))
    if any(run.loads for run in runs):
        note = "max over mean load, worst layer"
        yield _Figure("Router balance", note, charts.curves(runs, "max over mean load", from_zero=True))


def _details(run: History) -> Iterator[_Figure]:
    if run.timed_steps:
        yield _Figure("Time per phase and rank", "legend: mean of ranks", charts.time_by_rank(run))
    if run.loads:
        row = charts.least_even_row(run)
        yield _Figure("Expert load", "in the last tenth of the run", charts.load_by_layer(run))
        note = f"layer {run.layers[row]}, the least even"
        yield _Figure("Expert load over time", note, charts.load_over_time(run, row))
