"""`megatron report`: the metrics of one or more runs as one HTML page that needs no other file."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron.core._base.errors import UserError, require
from megatron.training._monitor import metrics_file


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("megatron report", description="Draw runs as one HTML page.")
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a --save folder or a --metrics-file"
    )
    parser.add_argument(
        "-o", "--output", type=Path, help="default: report.html beside the first run's metrics"
    )
    args = parser.parse_args(argv)
    paths = {str(run): metrics_file.locate(run) for run in args.runs}
    output = args.output or next(iter(paths.values())).with_name("report.html")
    if output.resolve() in [path.resolve() for path in paths.values()]:
        raise UserError(f"--output {output} is a run's metrics; choose another file.")
    require("matplotlib", needed_for="The report", install="pip install matplotlib")
    from megatron._report import history, page

    html = page.render([history.load(name, path) for name, path in paths.items()])
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(html, "utf-8", errors="replace")
    print(f"Wrote {output}; open it in a browser.")
