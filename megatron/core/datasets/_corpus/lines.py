"""Reads JSON lines and plain text, compressed or not."""

import io
from collections.abc import Iterator
from itertools import chain, groupby
from typing import BinaryIO

from xopen import xopen

from megatron.core._base.errors import UserError
from megatron.core.datasets._corpus import rows
from megatron.core.datasets._corpus.rows import NOT_UTF8, Row, Rows, is_unicode, record_of

TEXT_UNITS = ("file", "paragraph", "line")
_MAX_CHARACTERS = 1 << 28
"""Of a line, and of a document of plain text."""
_ROW_OVERHEAD = 32  # counted against a batch, so that very short rows cannot fill memory

Lines = Iterator[tuple[int, str]]
"""With their numbers."""
Sized = Iterator[tuple[int, Row, int]]
"""Each row's number, the row, and its characters."""


def read_json_lines(path: str) -> Iterator[Rows]:
    with open(path, "rb") as raw:
        yield from _batches(path, raw, _json_rows(_lines(path, raw)))


def read_text(path: str, key: str, unit: str) -> Iterator[Rows]:
    """Make a record `{key: text}` of each `unit`. A paragraph is a run of lines between blank ones."""
    with open(path, "rb") as raw:
        yield from _batches(path, raw, _text_rows(path, _lines(path, raw), key, unit))


def starts_with_a_record(path: str, key: str) -> bool:
    """Say whether the first line that is not blank is a JSON object with the field `key`."""
    with open(path, "rb") as raw:
        for _, row, _ in _json_rows(_lines(path, raw)):
            try:
                return key in record_of(row)
            except UserError:
                break
    return False


def _lines(path: str, raw: BinaryIO) -> Lines:
    number = 1
    try:
        # Bytes that are not UTF-8 pass as surrogates, so that they spoil only their own row.
        text = io.TextIOWrapper(xopen(raw, "rb", threads=0), "utf-8", "surrogateescape")
        while line := text.readline(_MAX_CHARACTERS + 1):
            if len(line) > _MAX_CHARACTERS:
                raise UserError(
                    f"{path}, line {number} is over {_MAX_CHARACTERS:,} characters long. "
                    "Put each document on a line of its own, and divide longer ones."
                )
            # A byte-order mark can start any line, because files are joined with `cat`.
            yield number, line.removeprefix("\ufeff")
            number += 1
        text.detach()  # Or it would close `raw`, which is still asked how far it has come.
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each decompressor raises its own kinds.
        raise UserError(
            f"{path}, line {number}: the file is damaged or cut short from about here on ({error}). "
            "Copy it again."
        ) from None


def _json_rows(lines: Lines) -> Sized:
    for number, line in lines:
        if line := line.strip():
            yield number, line, len(line)


def _text_rows(path: str, lines: Lines, key: str, unit: str) -> Sized:
    if unit == "file":
        yield _document(path, lines, key, is_paragraph=False)
        return
    for is_blank, run in groupby(lines, lambda numbered: not numbered[1].strip()):
        if is_blank:
            continue
        for part in [run] if unit == "paragraph" else (iter([line]) for line in run):
            yield _document(path, part, key, is_paragraph=True)


def _document(path: str, lines: Lines, key: str, is_paragraph: bool) -> tuple[int, Row, int]:
    start, first_line = next(lines, (1, ""))
    text, size, flaw = io.StringIO(), 0, None
    for number, line in chain([(start, first_line)], lines):
        size += text.write(line)
        if size > _MAX_CHARACTERS:
            smaller = "line" if is_paragraph else "paragraph, or line"
            raise UserError(
                f"{path}, line {start}: the document is over {_MAX_CHARACTERS:,} characters long. "
                f"Pass --text-documents {smaller}."
            )
        if flaw is None and not is_unicode(line):
            flaw = number, UserError(NOT_UTF8), 0
        elif flaw is None and "\0" in line:
            flaw = number, UserError("a zero byte, as in UTF-16 or a binary file (save it as UTF-8 text)"), 0
    if flaw:
        return flaw
    document = text.getvalue()
    if is_paragraph:
        document = document.removesuffix("\n")
    return start, {key: document}, size


def _batches(path: str, raw: BinaryIO, sized: Sized) -> Iterator[Rows]:
    batch, size, total = Rows(path, "line"), 0, 0
    is_seekable = raw.seekable()
    for number, row, characters in sized:
        batch.numbered.append((number, row))
        size, total = size + characters + _ROW_OVERHEAD, total + characters
        if size >= rows.BATCH_SIZE:
            batch.bytes_done = raw.tell() if is_seekable else total
            yield batch
            batch, size = Rows(path, "line"), 0
    if batch.numbered:
        batch.bytes_done = raw.tell() if is_seekable else total
        yield batch
