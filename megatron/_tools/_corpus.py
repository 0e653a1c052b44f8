"""The texts of a corpus, for preprocessing and tokenizer training alike."""

import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from megatron.core._base.errors import UserError
from megatron.core._base.options import Config, tool_option
from megatron.core.datasets._corpus import files, lines
from megatron.core.datasets._corpus.files import File
from megatron.core.datasets._corpus.reading import Reader
from megatron.core.datasets._corpus.rows import Record, Rows, is_unicode, quoted

_BAD_LINES_SHOWN = 5


@dataclass
class CorpusConfig(Config):
    """Corpus."""

    input: list[str] = tool_option(
        None,
        "Files, folders or patterns, read in order: Parquet, Arrow, JSON lines or plain text. The last two "
        "may be .gz, .zst, .xz or .bz2.",
        required=True,
    )
    input_format: str | None = tool_option(
        None, "The format of every file. Default: by its suffix.", choices=tuple(files.SUFFIXES)
    )
    json_keys: list[str] = tool_option(
        None, "The fields or columns that hold the text. Default: text.", derive=lambda _: ["text"]
    )
    text_documents: str = tool_option(
        "file",
        "What a document is in plain text: a whole file, each paragraph between blank lines, or each line.",
        choices=lines.TEXT_UNITS,
    )
    skip_bad_lines: bool = tool_option(
        False, "Count the lines and rows that cannot be used, instead of stopping at one."
    )


class Corpus:
    """Reads the files of a `CorpusConfig`, and says which they are."""

    def __init__(self, config: CorpusConfig) -> None:
        self._config = config
        self.keys = list(dict.fromkeys(config.json_keys))
        listing = files.find(config.input, config.input_format)
        if not config.input_format:
            listing.files = [self._by_content(file) for file in listing.files]
        self._files = listing.files
        for note in listing.notes():
            print(note)
        self.has_text = any(file.format == "text" for file in self._files)
        if self.has_text and config.text_documents == "file":
            print("Each text file is one document; --text-documents paragraph divides it at blank lines.")

    def _by_content(self, file: File) -> File:
        """Take a text file that starts with a record for JSON lines.

        JSON lines are often saved as .txt, and their braces and escapes are not text to train on.
        """
        can_look = file.format == "text" and os.path.isfile(file.path)
        if can_look and lines.starts_with_a_record(file.path, self.keys[0]):
            return File(file.path, "jsonl")
        return file

    def batches(self) -> Generator[Rows, None, None]:
        reader = Reader(self.keys, text_unit=self._config.text_documents)
        return reader.batches(self._files)

    def converter(self, function: Callable[[list[str]], Any]) -> Callable[[Rows], list[Any]]:
        """Make what applies `function` to every key's texts in each row of a batch. A worker can run it."""
        return partial(Rows.convert, function=partial(_convert_fields, self.keys, function))

    def documents(self, converted: Iterable[list[Any]]) -> Iterator[Any]:
        """Yield the good rows among the results of a `converter`. A bad one is raised, or counted."""
        good = bad = 0
        for result in (result for batch in converted for result in batch):
            if not isinstance(result, UserError):
                good += 1
                yield result
            elif not self._config.skip_bad_lines:
                raise UserError(f"{result} {self._way_out(is_first=not good)}")
            else:
                bad += 1
                if bad <= _BAD_LINES_SHOWN:
                    tqdm.write(f"Skipping {result}", sys.stderr)
        if bad:
            print(f"Skipped {bad:,} bad {'line' if bad == 1 else 'lines'} of {good + bad:,}.")
        if not good:
            paths = files.some_of([file.path for file in self._files])
            reason = "--skip-bad-lines has left nothing" if bad else "there is nothing to read"
            raise UserError(f"No document in {paths}: {reason}.")

    def _way_out(self, is_first: bool) -> str:
        way_out = "Fix it, or pass --skip-bad-lines."
        is_guessed = not (self._config.input_format or files.format_by_name(self._files[0].path))
        if is_first and is_guessed:
            return f"{way_out} If the file is not JSON lines, pass --input-format text, parquet or arrow."
        return way_out

    def all_empty(self) -> UserError:
        return UserError(
            f"Every text under --json-keys {' '.join(self.keys)} is empty; choose another field."
        )


def prepare_output(prefix: str) -> None:
    """Make the folder that files starting with `prefix` go in."""
    if not os.path.basename(prefix):
        raise UserError(f"--output-prefix {prefix!r} needs the start of a file name, as in {prefix}corpus.")
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)


def _convert_fields(keys: Sequence[str], function: Callable[[list[str]], Any], record: Record) -> list[Any]:
    return [function(_texts(record, key)) for key in keys]


def _texts(record: Record, key: str) -> list[str]:
    if key not in record:
        raise UserError(f"there is no {key!r} among the fields {list(record)[:10]} (--json-keys chooses)")
    texts = record[key] if isinstance(record[key], list) else [record[key]]
    for text in texts:
        if not isinstance(text, str):
            raise UserError(f"{key!r} must be text or a list of texts, not {quoted(text)}")
        if not is_unicode(text):
            raise UserError(f"{key!r} holds half of a surrogate pair, which is not a character")
    return texts
