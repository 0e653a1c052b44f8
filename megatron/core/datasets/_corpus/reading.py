"""Streams the rows of a corpus's files, whatever their formats."""

import os
import sys
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from megatron.core.datasets._corpus import lines
from megatron.core.datasets._corpus.files import File, some_of
from megatron.core.datasets._corpus.rows import Rows

_TABLES = ("parquet", "arrow")


@dataclass(frozen=True)
class Reader:
    columns: Sequence[str]
    """What a table must have. Plain text becomes the first."""
    optional_columns: Sequence[str] = ()
    text_unit: str = "file"
    """What makes a row in plain text: one of `lines.TEXT_UNITS`."""

    def batches(self, files: Sequence[File]) -> Generator[Rows, None, None]:
        """Yield all rows in order, with a progress bar if standard error is a terminal."""
        sizes = [os.path.getsize(file.path) for file in files]
        for file in files[1:]:  # A shard that cannot be opened should not take hours to show.
            if file.format in _TABLES:
                next(self._read(file), None)
        empty = []
        with tqdm(total=sum(sizes) or None, unit="B", unit_scale=True, leave=False, disable=None) as bar:
            for file, size in zip(files, sizes, strict=True):
                before, has_rows = bar.n, False
                for batch in self._read(file):
                    bar.update(before + batch.bytes_done - bar.n)
                    has_rows = True
                    yield batch
                bar.update(max(0, before + size - bar.n))
                if not has_rows:
                    empty.append(file.path)
        if empty and len(empty) < len(files):
            print(f"Warning: there is nothing in {some_of(empty)}.", file=sys.stderr)

    def _read(self, file: File) -> Iterator[Rows]:
        if file.format in _TABLES:
            from megatron.core.datasets._corpus import tables  # pyarrow is large, and few jobs need it.

            return tables.read_table(file, self.columns, self.optional_columns)
        if file.format == "text":
            return lines.read_text(file.path, self.columns[0], self.text_unit)
        return lines.read_json_lines(file.path)
