"""The report's figures, as SVG. Runs are told apart by colour, so no text of the user's enters them."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import cycle
from typing import ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from megatron._report.history import History

P = ParamSpec("P")
COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#ca8a04", "#0891b2", "#57534e"]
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
_MOST_POINTS = 600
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


@_as_svg
def curves(runs: Sequence[History], name: str, dots: str = "", from_zero: bool = False) -> Axes:
    """Draw `name` against the step for each run, and the series `dots` as points."""
    axes = _axes("step", (6.2, 1.9))
    for run, colour in zip(runs, cycle(COLOURS)):
        if series := run.series.get(name):
            steps, values = _thinned(series)
            axes.plot(steps, values, color=colour, linewidth=1.2, marker="." if len(series) < 30 else "")
        if points := run.series.get(dots):
            axes.plot(list(points), list(points.values()), "o", color=colour, mfc="white", markersize=5)
    if from_zero:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    if axes.get_ylim()[1] >= 2000:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid()
    return axes


def _thinned(series: Mapping[int, float]) -> np.ndarray:
    points = np.array(list(series.items()))
    return np.array([part.mean(0) for part in np.array_split(points, min(len(points), _MOST_POINTS))]).T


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
    rows = range(0, len(load), math.ceil(len(load) / 8))
    axes.set_yticks(rows, [str(run.layers[row]) for row in rows])
    axes.set_ylabel("layer")
    return axes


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


def _heat_map(axes: Axes, load: np.ndarray, span: tuple[float, float]) -> None:
    extent = (*span, len(load) - 0.5, -0.5)
    image = axes.imshow(
        load.clip(1 / 4, 4),
        "RdBu_r",
        LogNorm(1 / 4, 4),
        aspect="auto",
        interpolation="nearest",
        extent=extent,
    )
    bar = axes.figure.colorbar(image, ax=axes, label="load over the mean", pad=0.02)
    bar.set_ticks([1 / 4, 1 / 2, 1, 2, 4], labels=["\u2264\u00bc", "\u00bd", "1", "2", "\u22654"])
    bar.minorticks_off()
    bar.outline.set_visible(False)  # type: ignore[operator, unused-ignore]
