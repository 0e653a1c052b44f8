"""Reads what `torch.save` and `torch.distributed.checkpoint` wrote, without running any of it.

Files are loaded with `weights_only` onto the meta device, which gives each tensor's place in the file, and a
tensor is mapped only while it is in use. With `mmap=True` all that was read of a file would stay resident,
and torch's reader of stores would read a whole stack of experts for each one of them.
"""

import math
import pickle
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import IO, Any, Self

import numpy
import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core.dist_checkpointing._ranks import reason
from megatron.core.dist_checkpointing._tensors import INDEX_FILE, Reader, not_allowed

_RUNS_CODE = re.compile(
    r"""(os|posix|nt|sys|subprocess|shutil|socket|runpy|importlib|pty|ctypes|pickle|_pickle|webbrowser)\..+
    | (builtins|__builtin__)\.(eval|exec|compile|open|__import__)""",
    re.VERBOSE,
)
"""Nothing that a pickle names is imported or called. One that names these has been tampered with."""


class Record:
    """Stands in for an object of any class, and holds only its attributes."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def _stand_in(name: str) -> Any:
    """Return what a pickle gets in place of the class or function `name`."""
    if name in ("collections.defaultdict", "collections.OrderedDict"):
        return lambda *_: {}
    if _RUNS_CODE.fullmatch(name):
        raise not_allowed(name)
    return type("Record", (Record,), {})  # A new class, because a pickle may set attributes on it.


@dataclass(frozen=True)
class Stored:
    """Locates a tensor in a file."""

    path: Path
    start: int
    length: int
    layout: Tensor
    """On the meta device: the dtype, shape, strides and offset within the `length` bytes."""

    def view(self, layout: Tensor) -> Self:
        return replace(self, layout=layout)

    def read(self) -> Tensor:
        """Map the file for as long as the result lives."""
        layout = self.layout
        with _reading(self.path):
            data = numpy.memmap(self.path, numpy.uint8, "c", self.start, (self.length,))
            flat = torch.frombuffer(data, dtype=layout.dtype)
            return flat.as_strided(layout.shape, layout.stride(), layout.storage_offset())


def load(path: Path) -> Any:
    """Read the object that `torch.save` wrote to `path`. Tensors in its dicts come as `Stored`."""
    with _reading(path), path.open("rb") as file:
        _refuse_unmappable(file)
        return _located(_unpickle(file), path, 0)


class Store:
    """Reads a `torch.distributed.checkpoint` folder, ours or Megatron's, a slice at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._reader = Reader(folder, _stand_in)
        self.shapes = {key: shape for key, (shape, _) in self._reader.tensors.items()}
        self._places: dict[str, dict[tuple[int, ...], Any]] = defaultdict(dict)
        """Where each key's chunks lie in the files, by their offsets in the whole tensor."""
        for chunk, place in self._reader.storage_data.items():
            self._places[chunk.fqn][tuple(chunk.offset or ())] = place
        self._chunk = cache(self._load_chunk)

    def object(self, key: str) -> Any:
        """Return what is stored under `key` as bytes, or None."""
        return self._chunk(key, ()) if () in self._places[key] else None

    def read(self, key: str, index: tuple[int, ...] = ()) -> Tensor:
        """Gather `tensor[index]` from the chunks that hold it."""
        return self.block(key, [range(at, at + 1) for at in index])[(0,) * len(index)]

    def block(self, key: str, leading: Sequence[range]) -> Tensor:
        """Gather these ranges of a tensor's first dimensions, and all of the others."""
        wanted = [*leading, *map(range, self.shapes[key][len(leading) :])]
        shape, pieces = [len(span) for span in wanted], []
        with _reading(self.folder / INDEX_FILE):
            for chunk in self._reader.entries[key].chunks:
                held = [range(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True)]
                common = [
                    range(max(a.start, b.start), min(a.stop, b.stop))
                    for a, b in zip(wanted, held, strict=True)
                ]
                if all(common):
                    values = self._chunk(key, tuple(chunk.offsets)).read().reshape(chunk.sizes)
                    pieces.append((_within(wanted, common), values[_within(held, common)]))
            if sum(piece.numel() for _, piece in pieces) != math.prod(shape):
                raise ValueError(f"it holds only part of {key}")
            if len(pieces) == 1:
                return pieces[0][1]
            whole = pieces[0][1].new_empty(shape)
            for box, piece in pieces:
                whole[box] = piece
            return whole

    def _load_chunk(self, key: str, offset: tuple[int, ...]) -> Any:
        place = self._places[key][offset]
        path = self.folder / place.relative_path
        with _reading(path), self._reader.opened(place) as file:
            return _located(_unpickle(file), path, place.offset)


def _within(outer: Sequence[range], inner: Sequence[range]) -> tuple[slice, ...]:
    pairs = zip(outer, inner, strict=True)
    return tuple(slice(part.start - whole.start, part.stop - whole.start) for whole, part in pairs)


def _unpickle(file: IO[bytes]) -> Any:
    file.seek(0)
    unknown = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    file.seek(0)
    with torch.serialization.safe_globals([(_stand_in(name), name) for name in unknown]):
        try:
            return torch.load(file, map_location="meta", weights_only=True)
        except pickle.UnpicklingError:  # torch's own message suggests turning the protection off.
            raise ValueError("it is damaged, or holds more than tensors and settings") from None


def _located(node: Any, path: Path, start: int) -> Any:
    """Put a `Stored` in place of each tensor of the archive that begins at byte `start` of `path`."""
    if isinstance(node, dict):
        return {key: _located(child, path, start) for key, child in node.items()}
    if isinstance(node, Tensor):
        storage = node.untyped_storage()
        offset = getattr(storage, "_checkpoint_offset", None)
        if offset is None:
            raise ValueError("it holds a tensor without values")
        return Stored(path, start + offset, storage.nbytes(), node.detach())
    return node


def _refuse_unmappable(file: IO[bytes]) -> None:
    """Refuse the archives whose bytes would be misread without any error."""
    archive = zipfile.ZipFile(file)
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
        raise ValueError("it was written on a big-endian machine")
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
        raise ValueError("it is compressed, which torch.save never does")
    # With that entry, torch works out the offsets by the rules of its own writer, which gives no version.
    if ".format_version" in entries and entries[".format_version"].create_version:
        raise ValueError("another program has repacked it; load it with torch and save it again")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{path} is missing.") from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"{path} is unreadable ({reason(error)}).") from None
