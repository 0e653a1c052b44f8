"""Reads `.bin` files on demand, through a few descriptors, and notices when one changes during a run.

A mapped file that is cut ends the process with a bus error, and each mapping of Python's takes a descriptor.
"""

import hashlib
import os
import weakref
from functools import lru_cache

from megatron.core._base.errors import UserError

_OPEN_AT_ONCE = 128
_BLOCKS = 64
_WATCHED_BYTES = 1 << 17


class _Descriptor:
    """Is closed once the cache has dropped it and no thread reads through it."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


class TokenFile:
    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self._stamp = _stamp(os.stat(path))
        self.size = self._stamp[0]
        self._sample: str | None = None

    def read(self, start: int, size: int) -> bytes:
        try:
            descriptor = _descriptor(self)
            if self._sample is None and _stamp(os.fstat(descriptor.number)) == self._stamp:
                self._sample = self.checksum(_WATCHED_BYTES)
            data = os.pread(descriptor.number, size, start)
            if (stamp := _stamp(os.fstat(descriptor.number))) != self._stamp:
                self._accept_if_only_touched(stamp)
        except OSError as error:
            raise UserError(f"Cannot read {self.path} ({error.strerror}). Restore it, and resume.") from None
        return data

    def checksum(self, budget: int) -> str:
        """Hash the size, and about `budget` bytes in evenly spaced blocks. They cover all of a small file."""
        descriptor, digest = _descriptor(self), hashlib.sha256(str(self.size).encode())
        blocks = min(max(budget >> 12, 2), _BLOCKS)
        length = -(-budget // blocks)
        for start in range(0, self.size, max(self.size // blocks, length)):
            digest.update(os.pread(descriptor.number, length, start))
        return digest.hexdigest()

    def _accept_if_only_touched(self, stamp: tuple[int, int]) -> None:
        if stamp[0] != self.size or self.checksum(_WATCHED_BYTES) != self._sample:
            raise UserError(f"{self.path} was changed while in use. Restore it, and resume.")
        self._stamp = stamp


@lru_cache(_OPEN_AT_ONCE)
def _descriptor(file: TokenFile) -> _Descriptor:
    return _Descriptor(file.path)


def _stamp(found: os.stat_result) -> tuple[int, int]:
    return found.st_size, found.st_mtime_ns
