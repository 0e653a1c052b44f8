"""A folder that appears whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron.core._base.errors import UserError
from megatron.training._checkpoint.store import _sync

_DRAFT = ".partial"
_LAST = ("config.json", "latest_checkpointed_iteration.txt")
"""The files that make a folder a model."""


def require_free(target: Path) -> None:
    if os.path.lexists(target) and not (target.is_dir() and set(os.listdir(target)) <= {_DRAFT}):
        raise UserError(f"--save-dir {target} already holds something. Give a new or an empty folder.")


@contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """An empty folder, which becomes `target` if the block ends well. One left by a killed job is reused."""
    # A folder that exists may be a mount point, which can be neither replaced nor renamed into.
    is_new = not target.exists()
    draft = target.with_name(f".{target.name}{_DRAFT}") if is_new else target / _DRAFT
    draft.mkdir(parents=True, exist_ok=True)
    lock = os.open(draft, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another conversion is writing {target}. Give another --save-dir.") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        try:
            for path in draft.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            yield draft
            _publish(draft, target, is_new)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    finally:
        os.close(lock)


def _publish(draft: Path, target: Path, is_new: bool) -> None:
    for path in [*draft.iterdir(), draft]:
        _sync(path)
    require_free(target)
    if is_new:
        draft.rename(target)
    else:
        for path in sorted(draft.iterdir(), key=lambda path: path.name in _LAST):
            path.rename(target / path.name)
    _sync(target.parent if is_new else target)
