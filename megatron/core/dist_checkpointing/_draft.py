"""Files that are written out of sight, and published only once all of them are on the disk."""

import errno
import os
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Draft:
    """Names the hidden folder `path`, whose files are meant for `target`."""

    path: Path
    target: Path

    @classmethod
    def beside(cls, target: Path) -> Self:
        """Choose a folder that becomes `target` by one rename."""
        return cls(target.with_name(f".{target.name}.partial"), target)

    @classmethod
    def inside(cls, target: Path) -> Self:
        """Choose a folder within `target`, which may be a mount point or hold other files."""
        return cls(target / ".partial", target)

    def publish(self, make_room: Callable[[], None], markers: Collection[str] = ()) -> None:
        """Sync everything, call `make_room` to deal with what the target holds, and move the files there.

        From inside, files move one by one. `markers` name those that make the target pass for whole, and
        they move last.
        """
        for path in [*self.path.rglob("*"), self.path]:
            sync(path)
        make_room()
        if self.path.parent == self.target:
            for path in sorted(self.path.iterdir(), key=lambda path: path.name in markers):
                path.replace(self.target / path.name)
        else:
            self.path.rename(self.target)
        sync(self.path.parent)

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or a folder. A link is deleted, and never followed."""
    if path.is_symlink() or not path.is_dir():
        path.unlink()
    else:
        shutil.rmtree(path)
