"""Chooses what the report shows. `page.html.jinja` lays it out."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup

from megatron._report import charts, comparison, study_words, text
from megatron._report.history import TEST, VALIDATION, History
from megatron._report.progress import AXES
from megatron._report.study import Layer, Study, shares

_MOST_FINDINGS = 50
_MOST_VALIDATION_SETS = 12
_SETS_WITH_A_COLUMN = 6
_CURVES = (
    ("Throughput", "tokens per second", "tokens per second"),
    ("Router balance", "max over mean load, worst layer", "max over mean load"),
    ("Gradient norm", "before clipping", "grad norm"),
)
"""Title, note and series."""
_CURVES_OF_SEVERAL = (*_CURVES, ("Learning rate", "", "learning rate"))


class _Figure(NamedTuple):
    title: str
    note: str
    svg: str


class _Curves(NamedTuple):
    title: str
    note: str
    svgs: dict[str, str]
    """By axis."""


class _Run(NamedTuple):
    colour: str
    findings: list[str]
    figures: list[_Figure]
    summary: list[tuple[str, str]]


class _Expert(NamedTuple):
    load: list[float]
    """Over the mean: on all the data, and then on each data set that has a column."""
    favourite_set: int | None
    """Counted from 1, if there are too many for a column each."""
    partner: str


def render(names: Sequence[str], runs: Sequence[History], studies: Mapping[str, Study], axis: str) -> str:
    """Give a section to each of `names`, which has a run, a study of its experts, or both."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"words": study_words, "study_figures": _study_figures, "experts_of": _experts}
    axes = [name for name in AXES if any(run.progress.places[name] for run in runs)]
    colours = charts.colours(len(runs))
    return environment.get_template("page.html.jinja").render(
        names=names,
        table=comparison.of(runs) if runs else None,
        colours=colours,
        axes={name: AXES[name] for name in axes},
        first_axis=axis,
        left_out={name: [run.name for run in runs if not run.progress.places[name]] for name in axes},
        curves=list(_curves(runs, axes)) if runs else [],
        runs={run.name: _shown(run, colour) for run, colour in zip(runs, colours, strict=True)},
        studies=studies,
        most_findings=_MOST_FINDINGS,
        sets_with_a_column=_SETS_WITH_A_COLUMN,
    )


def _as_text(value: Any) -> Any:
    return text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _shown(run: History, colour: str) -> _Run:
    rows = (line.partition(":") for line in run.summary.replace("\n ", " ").splitlines())
    return _Run(
        colour=colour,
        findings=[" ".join(finding.removeprefix("warning: ").split()) for finding in run.findings],
        figures=list(_details(run)),
        summary=[(name, words.strip()) for name, _, words in rows],
    )


def _curves(runs: Sequence[History], axes: Sequence[str]) -> Iterator[_Curves]:
    def drawn(lines: list[charts.Series], dots: charts.Series | None, from_zero: bool) -> dict[str, str]:
        return {axis: charts.curves(runs, axis, lines, dots, from_zero) for axis in axes}

    dots = runs[0].evaluations.get(VALIDATION) if len(runs) == 1 else None
    losses = drawn([run.series.get("lm loss", {}) for run in runs], dots, from_zero=False)
    yield _Curves("Loss", "circles are validation" if dots else "in training", losses)
    names = dict.fromkeys(name for run in runs for name in run.evaluations if name != TEST)
    for name in list(names)[:_MOST_VALIDATION_SETS]:
        if not (dots and name == VALIDATION):
            losses = drawn([run.evaluations.get(name, {}) for run in runs], None, from_zero=False)
            yield _Curves("Validation loss", name.partition(": ")[2], losses)
    for title, note, name in _CURVES if len(runs) == 1 else _CURVES_OF_SEVERAL:
        if any(name in run.series for run in runs):
            yield _Curves(
                title, note, drawn([run.series.get(name, {}) for run in runs], None, from_zero=True)
            )


def _details(run: History) -> Iterator[_Figure]:
    if run.timed_steps:
        yield _Figure("Time per phase and rank", "legend: mean of ranks", charts.time_by_rank(run))
    if run.loads:
        row = charts.least_even_row(run)
        yield _Figure("Expert load", "in the last tenth of the run", charts.load_by_layer(run))
        note = f"layer {run.layers[row]}, the least even"
        yield _Figure("Expert load over time", note, charts.load_over_time(run, row))


def _study_figures(study: Study) -> Iterator[_Figure]:
    layers = study.layers
    load = np.array([layer.load for layer in layers])
    yield _Figure("Load by layer", "", charts.counted_load(load, "layer", [layer.layer for layer in layers]))
    if (sets := len(study.data_sets)) > 1:
        layer = max(layers, key=lambda layer: layer.data_set_gap)
        svg = charts.counted_load(layer.load_by_data_set, "data set", range(1, sets + 1))
        yield _Figure("Load by data set", f"layer {layer.name}, with the widest gap", svg)
    layer = max(layers, key=lambda layer: layer.overlap().max())
    if layer.overlap().any():
        note = f"layer {layer.name}, with the closest pair"
        yield _Figure("Co-activation", note, charts.co_activation(layer))
    if study.compared_with:
        note = f"with iteration {study.compared_with.iteration:,}"
        yield _Figure("Agreement", note, charts.agreement(study))


def _experts(layer: Layer) -> Iterator[_Expert]:
    experts, sets = len(layer.load), len(layer.load_by_data_set)
    overall, by_set = experts * shares(layer.load), experts * shares(layer.load_by_data_set)
    for number, overlap in enumerate(layer.overlap()):
        yield _Expert(
            load=[overall[number], *(by_set[:, number] if 1 < sets <= _SETS_WITH_A_COLUMN else ())],
            favourite_set=int(by_set[:, number].argmax()) + 1 if layer.load[number] else None,
            partner=f"{overlap.argmax()}: {overlap.max():.0%}" if overlap.any() else text.ABSENT,
        )
