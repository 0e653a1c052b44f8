"""The report's HTML. All text is escaped; only the figures, which hold none of the user's, are not."""

from collections.abc import Iterator, Sequence
from html import escape
from statistics import median

from megatron._report import charts
from megatron._report.history import History

_MOST_FINDINGS = 50
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Training report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2937; background: #f6f7f9; margin: 0 auto;
       max-width: 1280px; padding: 20px; overflow-wrap: anywhere; }
h1 { font-size: 22px; margin: 0 0 12px; }
h2 { font-size: 17px; margin: 24px 0 10px; }
.card { background: white; border: 1px solid #e5e7eb; border-radius: 8px; padding: 10px 14px;
        margin: 0 0 12px; }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, var(--least)), 1fr));
        gap: 0 12px; }
.scroll { overflow-x: auto; overflow-wrap: normal; }
figcaption { font-weight: 600; } small { font-weight: 400; color: #6b7280; margin-left: 6px; }
svg { width: 100%; height: auto; display: block; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th { color: #6b7280; font-weight: 400; font-size: 13px; }
th, td { text-align: right; padding: 3px 0 3px 18px; }
tr > :first-child { text-align: left; padding-left: 0; }
i { display: inline-block; width: 11px; height: 11px; border-radius: 3px; margin-right: 8px; }
ul { margin: 4px 0 0; padding-left: 20px; } p { margin: 4px 0 0; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 16px; font-size: 13px; }
dt { color: #6b7280; } dd { margin: 0; }
</style></head><body>
<h1>Training report</h1>
"""
_COLUMNS = {  # Heading: series, whether its median rather than its last value, and format.
    "steps": ("iteration", False, ",.0f"),
    "last loss": ("lm loss", False, ".4f"),
    "validation loss": ("validation loss", False, ".4f"),
    "tokens per second": ("tokens per second", True, ",.0f"),
    "MFU (%)": ("MFU (%)", True, ".3g"),
    "max over mean load": ("max over mean load", False, ".2f"),
}


def render(runs: Sequence[History]) -> str:
    names = [
        f'<i style="background: {charts.COLOURS[index % len(charts.COLOURS)]}"></i>{escape(run.name)}'
        for index, run in enumerate(runs)
    ]
    parts = [_HEAD, _overview(runs, names), _grid(_comparisons(runs), 440)]
    for run, name in zip(runs, names, strict=True):
        parts += [f"<h2>{name}</h2>", _findings(run), _grid(_details(run), 360), _summary(run)]
    return "\n".join([*parts, "</body></html>\n"])


def _overview(runs: Sequence[History], names: Sequence[str]) -> str:
    rows = ["".join(f"<th>{heading}</th>" for heading in ["run", *_COLUMNS, "findings"])]
    for run, name in zip(runs, names, strict=True):
        cells = [name]
        for series, is_median, spec in _COLUMNS.values():
            values = [*run.series.get(series, {}).values()]
            cells.append(format(median(values) if is_median else values[-1], spec) if values else "&ndash;")
        rows.append("".join(f"<td>{cell}</td>" for cell in [*cells, len(run.findings)]))
    return f'<div class="card scroll"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'


def _grid(figures: Iterator[tuple[str, str, str]], least_width: int) -> str:
    cards = (
        f'<figure class="card"><figcaption>{title} <small>{note}</small></figcaption>{svg}</figure>'
        for title, note, svg in figures
    )
    return f'<div class="grid" style="--least: {least_width}px">{"".join(cards)}</div>'


def _comparisons(runs: Sequence[History]) -> Iterator[tuple[str, str, str]]:
    yield "Loss", "circles are validation", charts.curves(runs, "lm loss", dots="validation loss")
    yield "Throughput", "tokens per second", charts.curves(runs, "tokens per second", from_zero=True)
    yield "Gradient norm", "before clipping", charts.curves(runs, "grad norm", from_zero=True)
    if any(run.loads for run in runs):
        note = "max over mean load, worst layer"
        yield "Router balance", note, charts.curves(runs, "max over mean load", from_zero=True)


def _details(run: History) -> Iterator[tuple[str, str, str]]:
    if run.timed_steps:
        yield "Time per phase and rank", "legend: mean of ranks", charts.time_by_rank(run)
    if run.loads:
        row = charts.least_even_row(run)
        yield "Expert load", "in the last tenth of the run", charts.load_by_layer(run)
        note = f"layer {run.layers[row]}, the least even"
        yield "Expert load over time", note, charts.load_over_time(run, row)


def _findings(run: History) -> str:
    items = [escape(finding.removeprefix("warning: ")) for finding in run.findings[:_MOST_FINDINGS]]
    if more := len(run.findings) - len(items):
        items.append(f"and {more:,} more, in the metrics file")
    body = "".join(f"<li>{item}</li>" for item in items)
    body = (
        f"<ul>{body}</ul>" if items else "<p>None: no slow or skipped step, slow link or router collapse.</p>"
    )
    return f'<div class="card"><b>Findings</b>{body}</div>'


def _summary(run: History) -> str:
    rows = (line.partition(":") for line in run.summary.replace("\n ", " ").splitlines())
    body = "".join(f"<dt>{escape(name)}</dt><dd>{escape(text.strip())}</dd>" for name, _, text in rows)
    return f'<dl class="card">{body}</dl>' if body else ""
