"""Megatron's token files: `<prefix>.bin` holds the ids, and `<prefix>.idx` says where each sequence is."""

import glob
import os
import shutil
import struct
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from megatron.core._base.drafts import (
    close_durably,
    draft_of,
    refuse_to_replace,
    replacing,
    require_same_or_absent,
)
from megatron.core._base.errors import UserError
from megatron.core.datasets._files import mapped
from megatron.core.datasets._token_file import TokenFile

__all__ = ["DType", "IndexedDataset", "IndexedDatasetBuilder", "get_bin_path", "get_idx_path"]

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, document boundaries
_TYPES: dict[int, Any] = dict(
    enumerate([np.uint8, np.int8, np.int16, np.int32, np.int64, np.float64, np.float32, np.uint16], 1)
)
_CODES = {kind: code for code, kind in _TYPES.items()}
_BLOCK = 1 << 20  # index entries handled at once


def get_bin_path(path_prefix: str) -> str:
    """Return the path of the file that holds a dataset's tokens."""
    return f"{path_prefix}.bin"


def get_idx_path(path_prefix: str) -> str:
    """Return the path of the file that says where a dataset's sequences lie."""
    return f"{path_prefix}.idx"


class DType:
    """Chooses the type in which token ids are stored."""

    @staticmethod
    def optimal_dtype(cardinality: int | None) -> type[np.number]:
        return np.uint16 if cardinality is not None and cardinality < 65500 else np.int32


class IndexedDataset:
    """Reads sequences of tokens from a `.bin` and `.idx` pair, on demand, so `mmap` has no effect."""

    def __init__(self, path_prefix: str, multimodal: bool = False, mmap: bool = True) -> None:
        _refuse_multimodal(multimodal)
        self.path_prefix, self.mmap = str(path_prefix), mmap
        if not self.exists(self.path_prefix):
            raise UserError(why_missing(self.path_prefix))
        self._read_index(get_idx_path(self.path_prefix))
        self._file = TokenFile(get_bin_path(self.path_prefix))
        if self._file.size != self._bytes:
            raise self._damaged(
                f"the .bin has {self._file.size:,} bytes and the .idx describes {self._bytes:,}"
            )

    def _read_index(self, path: str) -> None:
        if os.path.getsize(path) < _HEADER.size:
            raise self._damaged("the .idx is shorter than its header")
        raw = mapped(Path(path))
        magic, version, code, count, boundaries = _HEADER.unpack(raw[: _HEADER.size].tobytes())
        if magic != _MAGIC or version != 1 or code not in _TYPES:
            raise self._damaged("the .idx does not start with Megatron's MMIDIDX version 1 header")
        if len(raw) != (size := _HEADER.size + 12 * count + 8 * boundaries):
            raise self._damaged(f"the .idx has {len(raw):,} bytes and its header describes {size:,}")
        self.dtype, self._width = _TYPES[code], np.dtype(_TYPES[code]).itemsize
        self.sequence_lengths = np.frombuffer(raw, "<i4", count, _HEADER.size)
        self.sequence_pointers = np.frombuffer(raw, "<i8", count, _HEADER.size + 4 * count)
        self.document_indices = np.frombuffer(raw, "<i8", boundaries, _HEADER.size + 12 * count)
        self._bytes = 0
        for first in range(0, count, _BLOCK):
            # Read, not mapped, so that the pages of a thousand files do not all stay in this process.
            entries = min(_BLOCK, count - first)
            lengths = np.fromfile(path, "<i4", entries, offset=_HEADER.size + 4 * first)
            stored = np.fromfile(path, "<i8", entries, offset=_HEADER.size + 4 * count + 8 * first)
            pointers, self._bytes = _byte_offsets(lengths, self._width, self._bytes)
            if lengths.min() < 0 or not np.array_equal(pointers, stored):
                raise self._damaged("the lengths and offsets in the .idx disagree")

    @property
    def index(self) -> Self:
        """Return this, which has the `dtype`, lengths, pointers and document indices of Megatron's index."""
        return self

    def _damaged(self, reason: str) -> UserError:
        return UserError(f"Dataset {self.path_prefix} is damaged: {reason}. Copy or preprocess it again.")

    @staticmethod
    def exists(path_prefix: str) -> bool:
        return os.path.isfile(get_idx_path(path_prefix)) and os.path.isfile(get_bin_path(path_prefix))

    def __len__(self) -> int:
        return len(self.sequence_lengths)

    def __getitem__(self, idx: int | slice) -> Any:
        """Return one sequence, or a list of them for a slice."""
        if isinstance(idx, slice):
            return [self.get(number) for number in range(len(self))[idx]]
        return self.get(idx)

    def get(self, idx: int, offset: int = 0, length: int | None = None) -> np.ndarray:
        """Return `length` tokens of sequence `idx` from `offset`, by default the rest of it, read-only."""
        offset, total = int(offset), int(self.sequence_lengths[idx])
        length = total - offset if length is None else int(length)
        if not 0 <= offset <= offset + length <= total:
            raise IndexError(f"tokens {offset} to {offset + length} of a sequence of {total}")
        start, size = int(self.sequence_pointers[idx]) + offset * self._width, length * self._width
        return np.frombuffer(self._file.read(start, size), self.dtype, length)

    def checksum(self, budget: int) -> str:
        """Identify the content by the number of sequences, and by about `budget` bytes of the tokens."""
        return f"{len(self)}:{self._file.checksum(budget)}"

    def __getstate__(self) -> tuple[str, bool, int, int]:
        return self.path_prefix, self.mmap, len(self), self._bytes

    def __setstate__(self, state: tuple[str, bool, int, int]) -> None:
        IndexedDataset.__init__(self, state[0], mmap=state[1])
        if self.__getstate__() != state:
            raise UserError(f"Dataset {self.path_prefix} was rewritten while in use. Start the run again.")


class IndexedDatasetBuilder:
    """Writes a `.bin` and `.idx` pair in constant memory. Earlier files stay untouched until `finalize`."""

    def __init__(self, bin_path: str, dtype: DTypeLike = np.int32, multimodal: bool = False) -> None:
        _refuse_multimodal(multimodal)
        self.dtype = np.dtype(dtype).type
        if self.dtype not in _CODES:
            raise UserError(f"Token files cannot hold {np.dtype(dtype)}; use uint16 or int32.")
        self._path = Path(bin_path)
        self._draft = draft_of(self._path)
        with ExitStack() as files:
            files.callback(self._draft.unlink, missing_ok=True)
            self._tokens = files.enter_context(self._draft.open("xb"))
            self._lengths = files.enter_context(tempfile.TemporaryFile(dir=self._path.parent))
            self._boundaries = files.enter_context(tempfile.TemporaryFile(dir=self._path.parent))
            self._close = weakref.finalize(self, files.pop_all().close)
        self._sequences = 0
        self.end_document()

    def __enter__(self) -> "IndexedDatasetBuilder":
        return self

    def __exit__(self, *error: object) -> None:
        """Remove the draft, unless `finalize` has published it."""
        self._close()

    def add_item(self, tensor: ArrayLike) -> None:
        """Append one sequence to the current document."""
        tokens = self._stored(tensor)
        self._append(tokens, [tokens.size])

    def end_document(self) -> None:
        self._boundaries.write(struct.pack("<q", self._sequences))

    def add_document(self, tensor: ArrayLike, lengths: Sequence[int]) -> None:
        """Append a whole document: its tokens, and the lengths of the sequences that they form."""
        tokens = self._stored(tensor)
        if sum(map(int, lengths)) != tokens.size or min(lengths, default=0) < 0:
            raise UserError(f"The sequence lengths {lengths} do not divide {tokens.size} tokens.")
        self._append(tokens, lengths)
        self.end_document()

    def add_index(self, path_prefix: str) -> None:
        """Append every document of another pair."""
        other = IndexedDataset(path_prefix)
        if other.dtype != self.dtype:
            raise UserError(
                f"{path_prefix} holds {np.dtype(other.dtype)} ids and cannot join {np.dtype(self.dtype)} "
                "ones. Preprocess all parts with the same tokenizer."
            )
        with open(get_bin_path(path_prefix), "rb") as tokens:
            shutil.copyfileobj(tokens, self._tokens)
        self._lengths.write(other.sequence_lengths.data)
        for first in range(1, len(other.document_indices), _BLOCK):
            self._boundaries.write((other.document_indices[first : first + _BLOCK] + self._sequences).data)
        self._sequences += len(other)

    def require_same_start(self) -> None:
        """Refuse now what `finalize` would without `overwrite`, if the tokens so far differ already."""
        self._tokens.flush()
        start = self._draft.read_bytes()
        if self._path.exists() and np.fromfile(self._path, np.uint8, len(start)).tobytes() != start:
            raise refuse_to_replace(self._path)

    def finalize(self, idx_path: str, *, overwrite: bool = True) -> None:
        """Write the index and publish both files. Without `overwrite`, only equal ones are replaced."""
        with self, replacing(Path(idx_path)) as index:
            boundaries = self._boundaries.tell() // 8
            index.write(_HEADER.pack(_MAGIC, 1, _CODES[self.dtype], self._sequences, boundaries))
            self._lengths.seek(0)
            shutil.copyfileobj(self._lengths, index)
            self._lengths.seek(0)
            end = 0
            for _ in range(0, self._sequences, _BLOCK):
                lengths = np.frombuffer(self._lengths.read(4 * _BLOCK), "<i4")
                pointers, end = _byte_offsets(lengths, np.dtype(self.dtype).itemsize, end)
                index.write(pointers.data)
            self._boundaries.seek(0)
            shutil.copyfileobj(self._boundaries, index)
            index.flush()
            close_durably(self._tokens)
            if not overwrite:
                require_same_or_absent(self._path, self._draft)
                require_same_or_absent(Path(idx_path), Path(index.name))
            # Two renames are not one step. Without an .idx, a crash between them leaves nothing that opens.
            Path(idx_path).unlink(missing_ok=True)
            self._draft.replace(self._path)

    def _stored(self, tensor: ArrayLike) -> np.ndarray:
        given = np.asarray(tensor)
        if given.dtype.kind == "U":  # Megatron takes ids that are written out, too.
            given = given.astype(np.int64)
        tokens = given.astype(self.dtype, copy=False)
        if tokens is not given and tokens.dtype.kind != "f" and (changed := given[tokens != given]).size:
            raise UserError(f"Token id {changed[0]} does not fit the {tokens.dtype} of {self._path}.")
        return tokens

    def _append(self, tokens: np.ndarray, lengths: Sequence[int]) -> None:
        self._lengths.write(struct.pack(f"<{len(lengths)}i", *lengths))
        self._tokens.write(tokens.tobytes())
        self._sequences += len(lengths)


def _byte_offsets(lengths: np.ndarray, width: int, start: int) -> tuple[np.ndarray, int]:
    """Lay sequences end to end from `start`, and return where each begins and where the last ends."""
    sizes = lengths.astype(np.int64) * width
    ends = start + np.cumsum(sizes)
    return ends - sizes, int(ends[-1])


def _refuse_multimodal(multimodal: bool) -> None:
    if multimodal:
        raise UserError("multimodal=True is not supported: token files hold text only.")


def why_missing(prefix: str) -> str:
    """Say which token files are absent, and name a pair that may have been meant."""
    absent = [path for path in (get_bin_path(prefix), get_idx_path(prefix)) if not os.path.isfile(path)]
    stem = prefix.removesuffix(".bin").removesuffix(".idx")
    near = sorted(glob.glob(glob.escape(stem) + ("/*.idx" if os.path.isdir(stem) else "*.idx")))
    near = [path.removesuffix(".idx") for path in near if IndexedDataset.exists(path.removesuffix(".idx"))]
    advice = f"Did you mean {near[0]}?" if near else "`megatron preprocess` makes such a pair."
    return f"Cannot find {' or '.join(absent)}. A data path is a .bin/.idx pair without its suffix. {advice}"
