"""`megatron report`: one or more runs as a table, and as one HTML page that needs no other file."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron._report import comparison, history, study, text
from megatron._report.history import History
from megatron._report.progress import AXES
from megatron.core._base.drafts import replacing
from megatron.core._base.errors import UserError, require
from megatron.training._checkpoint import store
from megatron.training._messages import log
from megatron.training._monitor import metrics_file


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    runs: list[History] = []
    study_files: dict[str, Path] = {}
    for path in dict.fromkeys(args.runs):
        run, study_file = _open(path)
        if run:
            runs.append(run)
        if study_file:
            study_files[str(path)] = study_file
    sources = [*(run.path for run in runs), *study_files.values()]
    output = args.output or sources[0].with_name("report.html")
    if output.resolve() in [path.resolve() for path in sources]:
        raise UserError(f"--output {output} is a run's metrics or experts; choose another file.")
    if output.exists() and not output.is_file():
        raise UserError(f"--output {output} is not a file; give one, such as report.html.")
    studies = {name: found for name, path in study_files.items() if (found := _current_study(path))}
    if runs and not any(run.progress.places[args.x_axis] for run in runs):
        raise UserError(f"The metrics of these runs do not give their {AXES[args.x_axis]}; drop --x-axis.")
    if runs:
        text.show(list(comparison.of(runs).lines()))
    require("matplotlib", needed_for="The report", install="pip install matplotlib")
    from megatron._report import page

    html = page.render(list(dict.fromkeys(map(str, args.runs))), runs, studies, args.x_axis)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output.resolve()) as file:
            file.write(html.encode())
    except OSError as error:
        raise UserError(f"Cannot write {output} ({error.strerror}); give another --output.") from None
    text.show([f"Wrote {output}; open it in a browser."])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "megatron report", description="Compare runs, and draw them as one page."
    )
    what = "a --save folder, a --metrics-file, or the --output of `megatron experts`"
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help=what)
    parser.add_argument(
        "-o", "--output", type=Path, help="default: report.html beside the first run's metrics"
    )
    what = "what the curves are drawn against when the page opens; default: steps"
    parser.add_argument("--x-axis", choices=AXES, type=str.lower, default="steps", help=what)
    return parser


def _open(path: Path) -> tuple[History | None, Path | None]:
    """Read its metrics, and find the study of its experts. An imported model has only the latter."""
    if study.is_study(path):
        return None, path
    if (path / study.NAME).is_file() and not (path / metrics_file.NAME).exists():
        return None, path / study.NAME
    run = history.load(str(path), metrics_file.locate(path))
    folder = _save_folder(run)
    return run, folder / study.NAME if folder and (folder / study.NAME).is_file() else None


def _save_folder(run: History) -> Path | None:
    """Find the run's --save folder.

    The paths that a run recorded hold only if they still lead to its metrics.
    """
    flags = run.jobs[-1] if run.jobs else {}
    metrics, save = flags.get("metrics_file"), flags.get("save")
    if metrics and save and Path(str(metrics)).resolve() == run.path.resolve():
        return Path(str(save))
    return run.path.parent if run.path.name == metrics_file.NAME else None


def _current_study(path: Path) -> study.Study | None:
    """Read it, unless the checkpoint that it is about has been replaced by another of the same iteration."""
    found = study.read(path)
    folder = path.with_name(store.folder_name(found.checkpoint.iteration))
    if path.name == study.NAME and folder.is_dir() and study.checksum_of(folder) != found.checkpoint.checksum:
        log.warning(f"{path} is about another checkpoint than {folder}, so it is left out. Make it again.")
        return None
    return found
