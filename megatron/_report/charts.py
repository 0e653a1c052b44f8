"""The report's figures, as SVG. Runs have colours and data sets numbers, so no user's text enters them."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from megatron._report.history import History
from megatron._report.progress import AXES
from megatron._report.study import Layer, Study

P = ParamSpec("P")
_COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#ca8a04", "#0891b2", "#57534e"]
_PHASE_COLOURS = {
    "data": "#eab308",
    "forward": "#93c5fd",
    "backward": "#3b82f6",
    "router": "#f97316",
    "dispatch": "#a7f3d0",
    "experts": "#10b981",
    "combine": "#047857",
    "optimizer": "#a78bfa",
    "garbage": "#92400e",
    "save": "#f9a8d4",
    "the rest": "#78716c",
    "moving": "#dc2626",
    "waiting": "#d1d5db",
}
_POINTS_OF_ONE_RUN, _POINTS_OF_SEVERAL = 600, 120
_MARKED_POINTS = 30
_HALF_PAGE = (6.2, 2.3)
"""Inches."""
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "axes.labelcolor": "#4b5563",
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
    "grid.color": "#eceef1",
    "legend.frameon": False,
}


def colours(count: int) -> list[str]:
    if count <= len(_COLOURS):
        return _COLOURS[:count]
    return [to_hex(colour) for colour in matplotlib.colormaps["turbo"](np.linspace(0.03, 0.97, count))]


def _as_svg(draw: Callable[P, Axes]) -> Callable[P, str]:
    @wraps(draw)
    def svg(*arguments: P.args, **keywords: P.kwargs) -> str:
        text, no_links = io.StringIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
        with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type, unused-ignore]
            figure = draw(*arguments, **keywords).get_figure(root=True)
            assert figure is not None
            figure.savefig(text, format="svg", metadata=no_links, dpi=150)
        return text.getvalue()[text.getvalue().index("<svg") :]

    return svg


def _axes(xlabel: str, inches: tuple[float, float] = (4.2, 2.5)) -> Axes:
    axes = Figure(inches, layout="constrained").subplots()
    axes.set_xlabel(xlabel)
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    return axes


Series = Mapping[int, float]


@_as_svg
def curves(
    runs: Sequence[History], axis: str, lines: Sequence[Series], dots: Series | None, from_zero: bool
) -> Axes:
    """Draw a line for each run against `axis`, and the first run's `dots`."""
    axes = _axes(AXES[axis], _HALF_PAGE)
    most = _POINTS_OF_ONE_RUN if len(runs) == 1 else _POINTS_OF_SEVERAL
    for run, line, colour in zip(runs, lines, colours(len(runs)), strict=True):
        if points := _points(run, axis, line):
            means = [part.mean(0) for part in np.array_split(np.array(points), min(len(points), most))]
            marker = "." if len(points) < _MARKED_POINTS else ""
            axes.plot(*np.transpose(means), color=colour, linewidth=1.2, marker=marker)
    if points := _points(runs[0], axis, dots or {}):
        axes.plot(*np.transpose(points), "o", color=_COLOURS[0], mfc="white", markersize=5)
    if from_zero:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    if axes.get_ylim()[1] >= 2000:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    if axis == "tokens" or (axis == "steps" and axes.get_xlim()[1] >= 1e5):
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid()
    return axes


def _points(run: History, axis: str, series: Series) -> list[tuple[float, float]]:
    places = run.progress.places[axis]
    return [
        (places[step], value) for step, value in series.items() if step in places and math.isfinite(value)
    ]


@_as_svg
def time_by_rank(run: History) -> Axes:
    axes = _axes("milliseconds in a mean step")
    ranks = np.arange(len(next(iter(run.seconds.values()))))
    rows = dict.fromkeys(_PHASE_COLOURS, np.zeros(len(ranks)))
    for name, seconds in run.seconds.items():
        shown = name if name in rows else "the rest"
        rows[shown] = rows[shown] + 1000 * seconds / run.timed_steps
    crowded = len(ranks) > 64
    height = 1 if crowded else 0.7
    left = np.zeros(len(ranks))
    for name, width in rows.items():
        if width.any():
            label = f"{'moving bytes' if name == 'moving' else name}  {width.mean():,.1f}"
            axes.barh(ranks, width, height, left, color=_PHASE_COLOURS[name], label=label, rasterized=crowded)
            left = left + width
    axes.set(ylabel="rank", ylim=(len(ranks) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    axes.figure.legend(loc="outside right upper", fontsize=8, handlelength=0.9, labelspacing=0.35)
    return axes


@_as_svg
def load_by_layer(run: History) -> Axes:
    """Draw each layer's load over the last tenth of the run."""
    axes = _axes("expert")
    tables = list(run.loads.values())
    load = np.mean(tables[-max(len(tables) // 10, 1) :], 0)
    _heat_map(axes, load, (-0.5, load.shape[1] - 0.5))
    _number_rows(axes, "layer", run.layers)
    return axes


def _number_rows(axes: Axes, label: str, numbers: Sequence[int]) -> None:
    rows = range(0, len(numbers), math.ceil(len(numbers) / 8))
    axes.set_yticks(rows, [str(numbers[row]) for row in rows])
    axes.set_ylabel(label)


def least_even_row(run: History) -> int:
    return int(np.mean([table.std(1) for table in run.loads.values()], 0).argmax())


@_as_svg
def load_over_time(run: History, row: int) -> Axes:
    axes = _axes("step")
    load = np.array([table[row] for table in run.loads.values()]).T
    _heat_map(axes, load, (min(run.loads) - 0.5, max(run.loads) + 0.5))
    axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    axes.set_ylabel("expert")
    return axes


@_as_svg
def counted_load(load: np.ndarray, label: str, numbers: Sequence[int]) -> Axes:
    """Draw the tokens [rows, experts], each row against its own mean."""
    axes = _axes("expert", _HALF_PAGE)
    _heat_map(axes, load / load.mean(1, keepdims=True).clip(min=1e-9), (-0.5, load.shape[1] - 0.5))
    _number_rows(axes, label, numbers)
    return axes


@_as_svg
def co_activation(layer: Layer) -> Axes:
    axes = _axes("expert", _HALF_PAGE)
    image = axes.imshow(100 * layer.overlap(), "Purples", vmin=0, aspect="auto", interpolation="none")
    _number_rows(axes, "expert", range(len(layer.load)))
    bar = axes.figure.colorbar(image, ax=axes, label="tokens in common (%)", pad=0.02)
    bar.outline.set_visible(False)  # type: ignore[operator, unused-ignore]
    return axes


@_as_svg
def agreement(study: Study) -> Axes:
    axes = _axes("layer", _HALF_PAGE)
    found = {layer.layer: layer.agreement for layer in study.layers if layer.agreement}
    styles = {"renumbered": "#93c5fd", "same": "#1d4ed8", "by_chance": "#9ca3af"}
    for name, colour in styles.items():
        shares = [100 * getattr(agreement, name) for agreement in found.values()]
        axes.plot(list(found), shares, ".-", color=colour, label=name.replace("_", " "), clip_on=False)
    axes.set(ylim=(0, 100), ylabel="choices in common (%)")
    axes.figure.legend(loc="outside upper center", ncols=len(styles), fontsize=8)
    axes.grid()
    return axes


def _heat_map(axes: Axes, load: np.ndarray, span: tuple[float, float]) -> None:
    extent = (*span, len(load) - 0.5, -0.5)
    image = axes.imshow(
        load.clip(1 / 4, 4),
        "RdBu_r",
        LogNorm(1 / 4, 4),
        aspect="auto",
        interpolation="none",
        extent=extent,
    )
    bar = axes.figure.colorbar(image, ax=axes, label="load over the mean", pad=0.02)
    bar.set_ticks([1 / 4, 1 / 2, 1, 2, 4], labels=["\u2264\u00bc", "\u00bd", "1", "2", "\u22654"])
    bar.minorticks_off()
    bar.outline.set_visible(False)  # type: ignore[operator, unused-ignore]
