"""Reads a corpus of JSON lines, for preprocessing and tokenizer training alike."""

import glob
import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from megatron.core._base.errors import UserError
from megatron.core._base.options import Config, tool_option

_MAX_LINE_CHARACTERS = 1 << 28
_BATCH_CHARACTERS = 1 << 18
_BAD_LINES_SHOWN = 5
_FROM_PLAIN_TEXT = r"""If it is plain text, this makes a document of each paragraph:
  python -c 'import json, sys
for text in sys.stdin.read().split("\n\n"): print(json.dumps({"text": text}))' < my.txt > corpus.jsonl"""


@dataclass
class CorpusConfig(Config):
    """Corpus."""

    input: list[str] = tool_option(
        None, "Files or patterns, read in order: one JSON object a line, in UTF-8. May be .gz.", required=True
    )
    json_keys: list[str] = tool_option(
        None, "The fields that hold the text. Default: text.", derive=lambda _: ["text"]
    )
    skip_bad_lines: bool = tool_option(
        False, "Count the lines that cannot be used, instead of stopping at one."
    )


@dataclass
class Lines:
    """Holds a batch of consecutive lines of one file."""

    path: str
    first_number: int
    lines: list[str]

    def convert(self, keys: Sequence[str], function: Callable[[list[str]], Any]) -> list[Any]:
        """Apply `function` to every key's texts, line by line. A bad line's result is its UserError."""
        results: list[Any] = []
        for number, line in enumerate(self.lines, self.first_number):
            # A byte-order mark can start any line, because files are joined with `cat`.
            if line := line.removeprefix("\ufeff").strip():
                try:
                    record = _record(line)
                    results.append([function(_texts(record, key)) for key in keys])
                except UserError as error:
                    results.append(UserError(f"{self.path}, line {number}: {error}."))
        return results


class Corpus:
    """Reads the files of a `CorpusConfig`. Parsing is a step of its own, so that workers can share it."""

    def __init__(self, config: CorpusConfig) -> None:
        self.paths = [path for pattern in config.input for path in _files(pattern)]
        self.keys = list(dict.fromkeys(config.json_keys))
        self._skip_bad_lines = config.skip_bad_lines

    def batches(self) -> Generator[Lines, None, None]:
        """Yield all lines in order, with a progress bar if standard error is a terminal."""
        total = sum(map(os.path.getsize, self.paths))
        with tqdm(total=total or None, unit="B", unit_scale=True, leave=False, disable=None) as bar:
            for path in self.paths:
                with open(path, "rb") as raw:
                    before = bar.n
                    for batch in _read(path, raw):
                        if raw.seekable():
                            bar.update(before + raw.tell() - bar.n)
                        else:
                            bar.update(sum(map(len, batch.lines)))
                        yield batch

    def documents(self, converted: Iterable[list[Any]]) -> Iterator[Any]:
        """Yield the good lines among the results of `Lines.convert`. A bad one is raised, or counted."""
        good = bad = 0
        for result in (result for batch in converted for result in batch):
            if not isinstance(result, UserError):
                good += 1
                yield result
            elif not self._skip_bad_lines:
                is_plain = not good and self.paths[0].lower().endswith(".txt")
                way_out = _FROM_PLAIN_TEXT if is_plain else "Fix the line, or pass --skip-bad-lines."
                raise UserError(f"{result} {way_out}")
            else:
                bad += 1
                if bad <= _BAD_LINES_SHOWN:
                    tqdm.write(f"Skipping {result}", sys.stderr)
        if bad:
            print(f"Skipped {bad:,} bad {'line' if bad == 1 else 'lines'} of {good + bad:,}.")
        if not good:
            raise UserError(
                f'No document in {", ".join(self.paths)}; a line should be like {{"text": "Hi."}}.'
            )

    def all_empty(self) -> UserError:
        return UserError(
            f"Every text under --json-keys {' '.join(self.keys)} is empty; choose another field."
        )


def prepare_output(prefix: str) -> None:
    """Make the folder that files starting with `prefix` go in."""
    if not os.path.basename(prefix):
        raise UserError(f"--output-prefix {prefix!r} needs the start of a file name, as in {prefix}corpus.")
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)


def _files(pattern: str) -> list[str]:
    paths = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern))
    if not paths:
        raise UserError(f"--input {pattern}: there is no such file.")
    for path in filter(os.path.isdir, paths):
        raise UserError(f"--input {path} is a folder; name its files, as in '{Path(path, '*.jsonl')}'.")
    return paths


def _read(path: str, raw: BinaryIO) -> Iterator[Lines]:
    file: Any = gzip.GzipFile(fileobj=raw) if path.lower().endswith(".gz") else raw
    batch, size, number = Lines(path, 1, []), 0, 1
    # Bytes that are not UTF-8 pass as surrogates, so that they spoil only their own line.
    with io.TextIOWrapper(file, "utf-8", "surrogateescape") as text:
        try:
            while line := text.readline(_MAX_LINE_CHARACTERS + 1):
                if len(line) > _MAX_LINE_CHARACTERS:
                    raise UserError(
                        f"{path}, line {number} is over {_MAX_LINE_CHARACTERS:,} characters long. "
                        "Put each document on a line of its own, and divide longer ones."
                    )
                batch.lines.append(line)
                size, number = size + len(line), number + 1
                if size >= _BATCH_CHARACTERS:
                    yield batch
                    batch, size = Lines(path, number, []), 0
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(
                f"{path}, line {number}: not a whole gzip file ({error}). Copy it again."
            ) from None
        yield batch


def _record(line: str) -> dict[str, Any]:
    if not _is_unicode(line):
        raise UserError("not UTF-8 text (save the file as UTF-8, uncompressed or as .gz)")
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise UserError(f"not one JSON object on one line ({reason})") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"JSON that cannot be read ({error})") from None
    if not isinstance(record, dict):
        raise UserError(f'expected a JSON object such as {{"text": "Hi."}}, not {line[:40]}')
    return record


def _texts(record: dict[str, Any], key: str) -> list[str]:
    if key not in record:
        raise UserError(f"there is no {key!r} among the fields {list(record)[:10]} (--json-keys chooses)")
    texts = record[key] if isinstance(record[key], list) else [record[key]]
    for text in texts:
        if not isinstance(text, str):
            raise UserError(f"{key!r} must be text or a list of texts, not {json.dumps(text)[:40]}")
        if not _is_unicode(text):
            raise UserError(f"{key!r} holds half of a surrogate pair, which is not a character")
    return texts


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
