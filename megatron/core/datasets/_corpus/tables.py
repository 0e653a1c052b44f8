"""Reads Parquet and Arrow files a few rows at a time, however large their row groups and batches are."""

import mmap
import os
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from megatron.core._base.errors import UserError
from megatron.core.datasets._corpus import rows
from megatron.core.datasets._corpus.files import File
from megatron.core.datasets._corpus.rows import NOT_UTF8, Row, Rows

_MOST_ROWS = 1024
_PARQUET_BUFFER = 1 << 20
_ARROW_FILE_MARK = b"ARROW1"
_END_OF_ARROW_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

Slices = Iterator[tuple[Any, int]]
"""Small record batches, each with the bytes of the file that are done."""


def read_table(file: File, columns: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Rows]:
    """Make a record of each row, with `columns` and those of `optional` that the file has."""
    read_slices = _parquet_slices if file.format == "parquet" else _arrow_slices
    number = 1
    try:
        for part, bytes_done in read_slices(file.path, columns, optional):
            yield Rows(file.path, "row", list(enumerate(_records(part), number)), bytes_done)
            number += part.num_rows
    except (FileNotFoundError, PermissionError):
        raise
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"{file.path}, row {number}: the file is damaged, cut short or not {file.format.title()} "
            f"({str(error).strip()}). Copy it again."
        ) from None


def _records(part: Any) -> list[Row]:
    try:
        return part.to_pylist()
    except UnicodeDecodeError:
        if part.num_rows == 1:
            return [UserError(NOT_UTF8)]
        return [row for place in range(part.num_rows) for row in _records(part.slice(place, 1))]


def _chosen(path: str, names: list[str], columns: Sequence[str], optional: Sequence[str]) -> list[str]:
    for column in columns:
        if column not in names:
            raise UserError(f"{path}, row 1: there is no column {column!r} among {names[:20]}.")
        if names.count(column) > 1:
            raise UserError(f"{path}, row 1: several columns are named {column!r}; keep one.")
    return [*columns, *(column for column in optional if names.count(column) == 1)]


def _rows_at_once(count: int, size: int) -> int:
    return max(1, min(_MOST_ROWS, rows.BATCH_SIZE * count // max(size, 1)))


def _parquet_slices(path: str, columns: Sequence[str], optional: Sequence[str]) -> Slices:
    # Without a buffer, or with prefetching, a row group's whole column is read at once.
    settings = {"buffer_size": _PARQUET_BUFFER, "pre_buffer": False, "page_checksum_verification": True}
    with pyarrow.OSFile(path) as source:
        file = pyarrow.parquet.ParquetFile(source, **settings)
        chosen = _chosen(path, file.schema_arrow.names, columns, optional)
        total, done = file.metadata.num_rows, 0
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            step = _rows_at_once(group.num_rows, group.total_byte_size)
            for part in file.iter_batches(step, [number], chosen, use_threads=False):
                done += part.num_rows
                yield part, source.size() * done // max(total, 1)
        if done != total:
            raise OSError(f"it holds {done:,} of its {total:,} rows")


def _arrow_slices(path: str, columns: Sequence[str], optional: Sequence[str]) -> Slices:
    """Map the file, since one record batch may be all of it, and give back the pages that have been used."""
    size = os.path.getsize(path)
    if not size:
        raise OSError("it is empty")
    with open(path, "rb") as raw:
        memory = mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ)
    schema, batches = _record_batches(memory)
    chosen = _chosen(path, schema.names, columns, optional)
    # pyarrow trusts a file's offsets unless it is asked to check them. Of a nested column it checks all
    # the values, even for a slice.
    is_flat = not any(_has_values_apart(schema.field(name).type) for name in chosen)
    done = 0
    for whole in batches:
        batch, batch_bytes = whole.select(chosen), whole.get_total_buffer_size()
        batch.validate(full=not is_flat)
        step = _rows_at_once(batch.num_rows, batch.get_total_buffer_size())
        for first in range(0, batch.num_rows, step):
            part = batch.slice(first, step)
            part.validate(full=is_flat)
            done += batch_bytes * part.num_rows // batch.num_rows
            yield part, min(done, size)
            memory.madvise(mmap.MADV_DONTNEED)


def _record_batches(memory: mmap.mmap) -> tuple[Any, Iterator[Any]]:
    """Open either form of Arrow's IPC format: the file, or the stream that `datasets` writes."""
    source = pyarrow.BufferReader(pyarrow.py_buffer(memory))
    if memory[: len(_ARROW_FILE_MARK)] == _ARROW_FILE_MARK:
        file = pyarrow.ipc.open_file(source)
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    stream = pyarrow.ipc.open_stream(source)

    def batches() -> Iterator[Any]:
        yield from stream
        # pyarrow takes a stream that is cut between two batches for a whole one.
        if source.tell() != len(memory) or memory[-len(_END_OF_ARROW_STREAM) :] != _END_OF_ARROW_STREAM:
            raise OSError("the stream does not end where the file does")

    return stream.schema, batches()


def _has_values_apart(kind: Any) -> bool:
    return pyarrow.types.is_nested(kind) or pyarrow.types.is_dictionary(kind)
