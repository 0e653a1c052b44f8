"""Index arrays kept on disk under a hash of all that determines them, and mapped into memory.

The process that takes an entry's lock builds it, and the others wait, so there is no collective. A file whose
size or time is not the recorded one is used only if it still matches its checksum.
"""

import fcntl
import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from megatron.core._base.drafts import replacing
from megatron.core._base.errors import RunError, UserError
from megatron.core.datasets._files import mapped

_FORMAT = 2
_ALIGNMENT = 8
_LONGEST_BUILD_SECONDS = 6 * 3600
_WORTH_ANOTHER_FOLDER = 1 << 24
"""Bytes. An index of this size goes to the user's cache if the data's folder cannot be written."""


def fingerprint(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()


def default_folder(dataset_path: str | None) -> Path | None:
    return Path(dataset_path, "cache", "GPTDataset_indices") if dataset_path else None


def user_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "megatron-moe/indices").expanduser()


def cached(
    folder: str | Path | None,
    label: str,
    inputs: dict[str, object],
    size: int,
    build: Callable[[], Sequence[np.ndarray]],
) -> Sequence[np.ndarray]:
    """Load the arrays that `inputs` determine, or `build` them. They take about `size` bytes."""
    description = json.dumps({"format": _FORMAT, **inputs})
    name = f"{hashlib.sha256(description.encode()).hexdigest()[:32]}-{label}.index"
    folders = [] if folder is None else [Path(folder)]
    if size > _WORTH_ANOTHER_FOLDER:
        folders.append(user_folder())
    paths = [place / name for place in folders]
    for path in paths:
        if stored := _load(path):
            return stored
    arrays: Sequence[np.ndarray] = ()
    for path in paths:
        try:
            with turn_to_build(path):
                if stored := _load(path):
                    return stored
                arrays = arrays or _built(label, size, build)
                _store(path, arrays)
            return _load(path) or arrays
        except OSError as error:
            logging.getLogger(__name__).info("The %s index is not cached: %s", label, error)
    return arrays or _built(label, size, build)


def _built(label: str, size: int, build: Callable[[], Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
    if size < os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        with suppress(MemoryError):
            return build()
    raise UserError(
        f"The {label} index does not fit in memory ({size / 2**30:,.0f} GiB). Ask for fewer samples, with "
        "--train-iters or --train-samples."
    )


@contextmanager
def turn_to_build(path: Path) -> Iterator[None]:
    """Wait while another process builds `path`. Without locks, racing writers produce the same bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_suffix(".lock")
    deadline = time.monotonic() + _LONGEST_BUILD_SECONDS
    with lock.open("ab") as file:
        while _is_taken(file.fileno()):
            if time.monotonic() > deadline:
                raise RunError(f"Another process has held {lock} for hours; end it, or delete that file.")
            time.sleep(0.01)
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def _is_taken(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _store(path: Path, arrays: Sequence[np.ndarray]) -> None:
    places, digest = [], hashlib.sha256()
    with replacing(path) as file:
        for array in arrays:
            places.append([array.dtype.str, array.shape, file.tell()])
            for data in (array.ravel().data, bytes(-array.nbytes % _ALIGNMENT)):
                file.write(data)
                digest.update(data)
    record = {"arrays": places, "sha256": digest.hexdigest(), "stamp": _stamp(path)}
    with replacing(path.with_suffix(".json")) as file:
        file.write(json.dumps(record).encode())


def _stamp(path: Path) -> list[int]:
    found = path.stat()
    return [found.st_size, found.st_mtime_ns]


def _load(path: Path) -> list[np.ndarray] | None:
    try:
        record = json.loads(path.with_suffix(".json").read_bytes())
        if _stamp(path) != record["stamp"]:
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != record["sha256"]:
                    return None
        data = mapped(path)
        return [np.ndarray(shape, dtype, data, offset) for dtype, shape, offset in record["arrays"]]
    except (OSError, ValueError, KeyError, TypeError):
        return None
