"""What `torch.save` and `torch.distributed.checkpoint` wrote, read without running any of it.

`torch.load` refuses Megatron's pickled settings unless it may run anything, and either reads a whole file or
keeps all of it mapped. Here every class becomes an inert record, and a tensor stays on disk until asked for.
"""

import io
import math
import pickle
import re
import struct
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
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

_INERT = re.compile(
    r"""(megatron|transformer_engine|modelopt|apex|torch\.distributed\.checkpoint|torch\.nn|torch\._C\._nn)\..+
    | argparse\.Namespace | types\.SimpleNamespace | signal\.Signals | _?io\.BytesIO | _codecs\.encode
    | pathlib(\._local)?\.\w*Path | datetime\.\w+ | collections\.defaultdict
    | (builtins|__builtin__)\.(set|frozenset|bytes|bytearray|slice|range|complex|dict|list|int|float|getattr)
    | numpy\.(ndarray|dtype|_?core\.multiarray\.(_reconstruct|scalar))
    | torch\.(device|serialization\._get_layout)""",
    re.VERBOSE,
)
_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class Record:
    """Stands in for an object of any allowed class, and holds only its attributes."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    path: Path
    start: int
    length: int
    layout: Tensor
    """On the meta device: the dtype, shape, strides and offset within the `length` bytes."""

    def view(self, layout: Tensor) -> Self:
        return replace(self, layout=layout)

    def read(self) -> Tensor:
        """Maps the file for as long as the result lives."""
        with _reading(self.path):
            data = numpy.memmap(self.path, numpy.uint8, "c", self.start, (self.length,))
            flat, layout = torch.frombuffer(data, dtype=self.layout.dtype), self.layout
            return flat.as_strided(layout.shape, layout.stride(), layout.storage_offset())


def _tensor(storage: Stored, offset: int, shape: Any, strides: Any, *more: Any) -> Stored:
    dtype = next((item for item in more if isinstance(item, torch.dtype)), storage.layout.dtype)
    return storage.view(torch.empty(0, dtype=dtype, device="meta").as_strided(shape, strides, offset))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, storages: dict[str, tuple[Path, int, int]]) -> None:
        super().__init__(io.BytesIO(data))
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        """Functions are made afresh, because a pickle can set attributes on whatever it is given."""
        if module == "torch" and isinstance(dtype := _STORAGES.get(name, vars(torch).get(name)), torch.dtype):
            return dtype
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch.Size":
                return tuple
            case "torch.storage.UntypedStorage":
                return torch.uint8
            case "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor_v3":
                return lambda *arguments: _tensor(*arguments)
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return lambda data, *_: data
            case "torch._tensor._rebuild_from_type_v2":
                return lambda rebuild, _, arguments, __: rebuild(*arguments)
            case path if _INERT.fullmatch(path) or path == "torch.Tensor":
                return type("Record", (Record,), {})
        raise pickle.UnpicklingError(f"it names {module}.{name}, which a checkpoint may not contain")

    def persistent_load(self, identity: Any) -> Stored:
        _, dtype, key, *_ = identity
        return Stored(*self._storages[key], torch.empty(0, dtype=dtype, device="meta"))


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


class _Section(io.RawIOBase):
    """A file that ends early. A zip archive is found from its end, whatever comes before it."""

    def __init__(self, file: IO[bytes], end: int) -> None:
        self._file, self._end = file, end

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return (
            self._file.seek(self._end + offset) if whence == io.SEEK_END else self._file.seek(offset, whence)
        )

    def tell(self) -> int:
        return self._file.tell()

    def read(self, size: int = -1) -> bytes:
        left = max(self._end - self.tell(), 0)
        return self._file.read(left if size < 0 else min(size, left))

    def seekable(self) -> bool:
        return True


def load(path: Path, start: int = 0, end: int = 0) -> Any:
    """The object that `torch.save` wrote to `path`, or between `start` and `end` in it."""
    with _reading(path), path.open("rb") as file:
        if (end := end or path.stat().st_size) > path.stat().st_size:
            raise EOFError("it is cut short")
        archive = zipfile.ZipFile(_Section(file, end))
        if min(entry.header_offset for entry in archive.infolist()) < start:  # It found an earlier one.
            raise EOFError("the end of an archive is damaged")
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ValueError("it was written on a big-endian machine")
        storages = {}
        for name, entry in entries.items():
            if entry.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it is compressed, which torch.save never does")
            file.seek(entry.header_offset + 26)  # The lengths of the two fields that precede the data.
            data = entry.header_offset + 30 + sum(struct.unpack("<2H", file.read(4)))
            storages[name.removeprefix("data/")] = path, data, entry.file_size
        return _Unpickler(archive.read(entries["data.pkl"]), storages).load()


class Store:
    """A `torch.distributed.checkpoint` folder. Unlike torch's reader, it reads a slice of a chunk alone."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._chunks: dict[str, list[tuple[tuple[int, ...], Any]]] = defaultdict(list)
        with _reading(folder / ".metadata"):
            index = _Unpickler((folder / ".metadata").read_bytes(), {}).load()
            entries = {key: entry for key, entry in index.state_dict_metadata.items() if vars(entry)}
            self.shapes: dict[str, tuple[int, ...]] = {key: entry.size for key, entry in entries.items()}
            self._sizes = {(key, c.offsets): c.sizes for key, entry in entries.items() for c in entry.chunks}
            for chunk, place in index.storage_data.items():
                if Path(place.relative_path).name != place.relative_path:
                    raise ValueError(f"it points to {place.relative_path}, outside the folder")
                where = folder / place.relative_path, place.offset, place.offset + place.length
                self._chunks[chunk.fqn].append((getattr(chunk, "offset", None) or (), where))
        self._load = cache(load)

    def object(self, key: str) -> Any:
        """What is stored under `key` as bytes, or None."""
        return load(*self._chunks[key][0][1]) if key in self._chunks else None

    def read(self, key: str, index: tuple[int, ...] = ()) -> Tensor:
        """`tensor[index]`, gathered from the chunks that hold it."""
        shape, pieces = self.shapes[key][len(index) :], []
        with _reading(self.folder / ".metadata"):
            for offset, where in self._chunks[key]:
                sizes = self._sizes[key, offset]
                within = tuple(wanted - start for wanted, start in zip(index, offset, strict=False))
                if math.prod(sizes) and all(0 <= at < size for at, size in zip(within, sizes, strict=False)):
                    box = tuple(slice(start, start + size) for start, size in zip(offset, sizes, strict=True))
                    pieces.append((box[len(index) :], self._load(*where).read().reshape(sizes)[within]))
            if sum(piece.numel() for _, piece in pieces) != math.prod(shape):
                raise ValueError(f"it holds only part of {key}")
            if len(pieces) == 1:
                return pieces[0][1]
            whole = pieces[0][1].new_empty(shape)
            for box, piece in pieces:
                whole[box] = piece
            return whole
