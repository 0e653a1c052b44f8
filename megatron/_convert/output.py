"""Keeps a conversion from overwriting anything, or from sharing its `--save-dir` with another."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from megatron.core._base.errors import UserError
from megatron.core.dist_checkpointing._draft import Draft, remove
from megatron.training._checkpoint import store

_SIGNS_OF_A_MODEL = ("config.json", store.TRACKER)


def require_free(target: Path, flag: str = "--save-dir") -> None:
    is_empty = target.is_dir() and set(target.iterdir()) <= {Draft.inside(target).path}
    if os.path.lexists(target) and not is_empty:
        raise UserError(f"{flag} {target} already holds something. Give a new or an empty folder.")


@contextmanager
def drafting(target: Path, flag: str = "--save-dir") -> Iterator[Path]:
    """Lend an empty folder, which becomes `target` if the block ends well. A killed job's is reused."""
    draft = Draft.inside(target) if target.exists() else Draft.beside(target)
    draft.path.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        lock = os.open(draft.path, os.O_RDONLY)
        cleanup.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another conversion is writing {target}. Give another {flag}.") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        cleanup.callback(draft.discard)
        for path in draft.path.iterdir():
            remove(path)
        yield draft.path
        draft.publish(lambda: require_free(target, flag), _SIGNS_OF_A_MODEL)
