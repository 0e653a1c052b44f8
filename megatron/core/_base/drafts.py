"""Files that appear whole or not at all."""

import filecmp
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from os import fsync
from pathlib import Path
from typing import BinaryIO

from megatron.core._base.errors import UserError


def refuse_to_replace(path: Path) -> UserError:
    return UserError(
        f"{path} exists, with other content. Choose another --output-prefix, or add --overwrite."
    )


def require_same_or_absent(path: Path, draft: Path) -> None:
    if path.exists() and not filecmp.cmp(path, draft, shallow=False):
        raise refuse_to_replace(path)


def draft_of(path: Path) -> Path:
    """Make up a name beside `path` that no other process, on any machine, is writing to."""
    return path.with_name(f"{path.name}.{secrets.token_hex(6)}.partial")


def close_durably(file: BinaryIO) -> None:
    file.flush()
    fsync(file.fileno())
    file.close()


@contextmanager
def replacing(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` if the block ends without an error."""
    draft = draft_of(path)
    try:
        with draft.open("xb") as file:
            yield file
            close_durably(file)
        if not overwrite:
            require_same_or_absent(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
