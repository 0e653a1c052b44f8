"""Finds the files of a corpus, and tells their formats by their names."""

import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megatron.core._base.errors import UserError
from megatron.core._base.wording import some

SUFFIXES = {
    "jsonl": (".jsonl", ".json", ".ndjson"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "text": (".txt", ".text", ".md"),
}
"""Of each format."""
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2)$")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e|copying|notice|citation|changelog)(\.(md|txt|rst|cff))?"
    r"|(dataset_infos?|dataset_dict|state)\.json"
)
_HELD_OUT = re.compile(r"(?<![a-z])(test|validation|valid|val|dev|eval)(?![a-z])")
_TRAINING = re.compile(r"(?<![a-z])train(?![a-z])")
_NAMES_SHOWN = 8


@dataclass(frozen=True)
class File:
    path: str
    format: str


@dataclass
class Listing:
    """Holds the files to read, in order, and what lay among them but is not read."""

    files: list[File] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)

    def notes(self) -> Iterator[str]:
        """Say what is read and what is not, unless it is just the one file that was named."""
        if len(self.files) == 1 and not self.passed_over:
            return
        by_format = defaultdict(list)
        for file in self.files:
            by_format[file.format].append(file.path)
        for name, paths in by_format.items():
            yield f"Reading as {name}: {some_of(paths)}."
        if self.passed_over:
            yield f"Not reading: {some_of(self.passed_over)}."
        if held_out := self._held_out_beside_training():
            yield (
                f"Warning: these files are named like held-out data, and are read along with the training "
                f"data: {some_of(held_out)}. To keep them apart, give each split by itself."
            )

    def _held_out_beside_training(self) -> list[str]:
        paths = {file.path: os.path.abspath(file.path) for file in self.files}
        shared = os.path.commonpath(list(paths.values()))
        names = {path: whole.removeprefix(shared).lower() for path, whole in paths.items()}
        if not any(map(_TRAINING.search, names.values())):
            return []
        return [path for path, name in names.items() if _HELD_OUT.search(name)]


def find(patterns: Sequence[str], format: str | None = None) -> Listing:
    """List what files, folders and patterns name. `format` is that of every file, whatever its suffix."""
    listing = Listing()
    named = [path for pattern in patterns for path in _matches(pattern)]
    for path in named:
        if os.path.isdir(path):
            _add_folder(listing, path, format, above=())
        elif len(named) > 1 and _is_about_the_data(path):  # As `folder/*` gives it.
            listing.passed_over.append(path)
        else:
            listing.files.append(File(path, format or format_by_name(path) or "jsonl"))
    if not listing.files:
        known = " ".join(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
        found = f"only {some_of(listing.passed_over)}" if listing.passed_over else "nothing"
        raise UserError(
            f"There is no corpus file in {some_of(patterns)}, which holds {found}. In a folder, the files "
            f"that end in {known} are read, compressed ones too."
        )
    return listing


def format_by_name(path: str) -> str | None:
    name = _COMPRESSED.sub("", path.lower())
    return next((format for format, suffixes in SUFFIXES.items() if name.endswith(suffixes)), None)


def some_of(paths: Sequence[str]) -> str:
    return some(paths, _NAMES_SHOWN)


def _matches(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    paths = sorted(glob.glob(pattern, recursive=True))
    if "**" in pattern:  # It matches the files of its folders too, which would be read twice.
        paths = [path for path in paths if not os.path.isdir(path)]
    if not paths:
        raise UserError(f"{pattern}: there is no such file or folder.")
    return paths


def _is_about_the_data(path: str) -> bool:
    return bool(_ABOUT_THE_DATA.fullmatch(os.path.basename(path).lower()))


def _add_folder(listing: Listing, folder: str, format: str | None, above: tuple[str, ...]) -> None:
    """Add a folder's files and folders in the order of their names. Links are followed."""
    real = os.path.realpath(folder)
    if real in above:
        raise UserError(f"{folder} is a link to a folder that holds it; remove the link.")
    shards = _shards_of_saved_dataset(Path(folder))
    listing.files += [File(os.path.join(folder, name), "arrow") for name in shards]
    for name in sorted(set(os.listdir(folder)) - set(shards)):
        path = os.path.join(folder, name)
        file_format = format or format_by_name(name)
        if shards or name.startswith(".") or _is_about_the_data(name):
            listing.passed_over.append(path)
        elif os.path.isdir(path):
            _add_folder(listing, path, format, (*above, real))
        elif file_format:
            listing.files.append(File(path, file_format))
        else:
            listing.passed_over.append(path)


def _shards_of_saved_dataset(folder: Path) -> list[str]:
    """Read which files `datasets.save_to_disk` wrote. Its caches lie beside them, with the same rows."""
    state = folder / "state.json"
    if not (state.is_file() and any(folder.glob("*.arrow"))):
        return []
    try:
        names = [Path(shard["filename"]).name for shard in json.loads(state.read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"{state} does not list the data set's files; copy it again, or name them.") from None
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise UserError(f"{state} lists {some_of(missing)}, which the folder lacks; copy the data set again.")
    return names
