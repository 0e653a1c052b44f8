"""Files that appear whole or not at all."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from os import fsync
from pathlib import Path
from typing import BinaryIO


def draft_of(path: Path) -> Path:
    """Make up a name beside `path` that no other process, on any machine, is writing to."""
    return path.with_name(f"{path.name}.{secrets.token_hex(6)}.partial")


def close_durably(file: BinaryIO) -> None:
    file.flush()
    fsync(file.fileno())
    file.close()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` if the block ends without an error."""
    draft = draft_of(path)
    try:
        with draft.open("xb") as file:
            yield file
            close_durably(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
