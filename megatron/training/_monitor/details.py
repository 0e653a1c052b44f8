"""What a run knows at its start, and has no room for on the screen."""

import importlib.metadata
import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import torch

from megatron.training._flags import description, validation
from megatron.training._flags.args import Args
from megatron.training._messages import only_a_warning

NAME = "startup.log"


def report(args: Args, summary: str, links: Sequence[str]) -> None:
    """Add the details to their file under `--save`, and print them or where they are."""
    if args.rank != 0:
        return
    details = "\n".join([*links, description.rows(_rows(args)), *_values(args)])
    where = f"--log-startup-details prints them; with --save they go to {NAME}"
    if args.save:
        path = Path(args.save, NAME)
        heading = f"== {datetime.now():%Y-%m-%d %H:%M:%S}, from iteration {args.iteration}"
        with only_a_warning(path), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"{heading}\n{summary}\n{details}\n\n")
            file.flush()
            where = str(path)
    print(details if args.log_startup_details else f"{'details:':<12}{where}", flush=True)


def _rows(args: Args) -> Iterator[tuple[str, str]]:
    versions = [f"torch {torch.__version__}", f"Python {platform.python_version()}", platform.platform()]
    with suppress(importlib.metadata.PackageNotFoundError):  # A checkout runs without being installed.
        versions.insert(0, f"megatron-moe {importlib.metadata.version('megatron-moe')}")
    yield "software", ", ".join(versions)
    for reason, flags in validation.without_effect(args).items():
        yield "no effect", f"{' '.join(flags)}, as {reason}"


def _values(args: Args) -> Iterator[str]:
    yield f"{'settings:':<12}as get_args() has them, whether typed, derived or a default"
    for name, value in sorted(validation.values(args).items()):
        yield f"  {name + ' ':.<56} {value}"
