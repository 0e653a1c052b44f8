"""Index arrays kept on disk under a hash of all that determines them.

Any process may build them. Racing writers produce the same bytes and rename them into place, so there is no
lock and no collective. A file is used only if it matches the checksum recorded beside it.
"""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from megatron.core._base.errors import UserError
from megatron.core.datasets._files import replacing

_FORMAT = 1
_MAP_ABOVE_BYTES = 1 << 22  # Mapped files are shared by a node's ranks, but each takes a file descriptor.


def fingerprint(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()


def cached(
    folder: str | Path | None,
    label: str,
    inputs: dict[str, object],
    names: Sequence[str],
    build: Callable[[], Sequence[np.ndarray]],
) -> Sequence[np.ndarray]:
    """Load the arrays `names`, or `build` them from `inputs`. Without a writable folder none is stored."""
    description = "".join(f"{key}: {value}\n" for key, value in {"format": _FORMAT, **inputs}.items())
    stem = f"{hashlib.sha256(description.encode()).hexdigest()[:32]}-{label}"
    paths = [Path(folder or "", f"{stem}-{name}.npy") for name in names]
    record = Path(folder or "", f"{stem}-description.txt")
    if folder is not None:
        with suppress(OSError):
            if record.read_bytes() == _record(description, paths):
                return _load(paths)
    try:
        arrays = build()
    except MemoryError as error:
        raise UserError(
            f"The {label} index does not fit in memory ({error}). Ask for fewer samples."
        ) from None
    if folder is None:
        return arrays
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        for path, array in zip(paths, arrays, strict=True):
            with replacing(path) as file:
                np.save(file, array)
        with replacing(record) as file:
            file.write(_record(description, paths))
        return _load(paths)
    except OSError as error:
        logging.getLogger(__name__).info("The %s index is not cached: %s", label, error)
        return arrays


def _record(description: str, paths: Sequence[Path]) -> bytes:
    for path in paths:
        with path.open("rb") as file:
            description += f"{path.name}: {hashlib.file_digest(file, 'sha256').hexdigest()}\n"
    return description.encode()


def _load(paths: Sequence[Path]) -> list[np.ndarray]:
    return [np.asarray(np.load(p, "r" if p.stat().st_size > _MAP_ABOVE_BYTES else None)) for p in paths]
