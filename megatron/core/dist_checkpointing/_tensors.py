"""The tensor side of a checkpoint: two planners for `torch.distributed.checkpoint`, and a safe index reader.

The planners are driven from here and not by torch's `save` and `load`, whose collectives would bypass
`comm`, whose errors are BaseExceptions and whose reader unpickles anything.
"""

import io
import math
import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from megatron.core._base.errors import Problems, UserError
from megatron.core._parallel import comm
from megatron.core.dist_checkpointing._boxes import Box, boxes
from megatron.core.dist_checkpointing._ranks import on_every_rank, on_first_rank, reason
from megatron.core.dist_checkpointing.mapping import ShardedTensor

INDEX_FILE = ".metadata"
_DTYPES = {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_ALLOWED = {
    "torch": {"Size", *_DTYPES},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def write(
    tensors: list[ShardedTensor], written: list[ShardedTensor], folder: Path, *, whole: bool, failure: str
) -> None:
    """Store the boxes of `written`, on all ranks. With `whole`, together they must cover all `tensors`."""
    planner = _SavePlanner(tensors, written, whole)
    plans = on_every_rank(failure, planner.create_local_plan)
    indexes: list[dcp.Metadata] = []
    on_first_rank(failure, lambda: indexes.append(planner.create_global_plan(plans)[1]))
    results = on_every_rank(failure, lambda: write_file(folder, comm.rank(comm.world()), planner.views))

    def finish() -> None:
        for rank, stored in enumerate(results):
            if stored and not (folder / stored[0].storage_data.relative_path).exists():
                raise UserError(
                    f"rank 0 cannot see what rank {rank} wrote; use a folder that all ranks share"
                )
        IndexWriter(folder).finish(indexes[0], results)

    on_first_rank(failure, finish)


def write_file(folder: Path, rank: int, views: dict[MetadataIndex, Tensor]) -> list[WriteResult]:
    """Store one box after another, so that the host holds a copy of one at most.

    torch's own writer keeps every copy until the file is closed. Where there is a GPU it also waits for the
    training stream, even to write tensors that are on the host.
    """
    if not views:
        return []
    path, results = folder / f"__{rank}_0.distcp", []
    with path.open("wb") as file:
        for index, view in views.items():
            offset = file.tell()
            torch.save(_alone_on_host(view), file)
            length = file.tell() - offset
            results.append(WriteResult(index, length, _StorageInfo(path.name, offset, length)))
        file.flush()
        os.fsync(file.fileno())
    return results


def _alone_on_host(view: Tensor) -> Tensor:
    """Give the values a storage of just their size, as `torch.save` writes a tensor's whole storage."""
    view = view.detach().contiguous().cpu()
    start = view.storage_offset() * view.itemsize
    return view.new_empty(0).set_(view.untyped_storage()[start : start + view.nbytes]).view(view.shape)


class IndexWriter(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Keep the folder's path and a random id out of the index."""


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, tensors: list[ShardedTensor], written: list[ShardedTensor], whole: bool) -> None:
        super().__init__()
        self.tensors, self.written, self.whole = tensors, written, whole
        self.views: dict[MetadataIndex, Tensor] = {}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for tensor in self.written:
            for box in boxes(tensor):
                index = MetadataIndex(tensor.key, box.offset)
                size, properties = torch.Size(tensor.sharding.shape), TensorProperties(box.view.dtype)
                data = TensorWriteData(_chunk(box), properties, size)
                items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                self.views[index] = box.view
        held = [(tensor.key, tuple(tensor.sharding.shape), tensor.data.dtype) for tensor in self.tensors]
        return dcp.SavePlan(items, planner_data=held)

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        entries: dict[str, Any] = {}
        problems = []
        for key, shape, dtype in (held for plan in all_plans for held in plan.planner_data):
            new = dcp.TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), [])
            if (first := entries.setdefault(key, new)) != new:
                was = f"{first.properties.dtype} {tuple(first.size)}"
                problems.append(f"{key} is given both as {was} and as {dtype} {shape}")
        if problems:
            raise Problems(problems)
        for item in (item for plan in all_plans for item in plan.items):
            assert item.tensor_data is not None
            entries[item.index.fqn].chunks.append(item.tensor_data.chunk)
        for key, entry in entries.items():
            count, total = sum(math.prod(chunk.sizes) for chunk in entry.chunks), math.prod(entry.size)
            if len(create_read_items_for_chunk_list(key, entry, entry.chunks)) > len(entry.chunks):
                problems.append(f"parts of {key} overlap; only one copy of each may have replica_id 0")
            elif count > total or (self.whole and count < total):
                problems.append(f"the parts of {key} with replica_id 0 hold {count} of its {total} elements")
        if problems:
            raise Problems(problems)
        return all_plans, dcp.Metadata(entries)


def not_allowed(name: str) -> pickle.UnpicklingError:
    return pickle.UnpicklingError(f"it names {name}, which a checkpoint may not contain")


class _IndexUnpickler(pickle.Unpickler):
    def __init__(self, path: Path, stand_in: Callable[[str], Any] | None) -> None:
        super().__init__(io.BytesIO(path.read_bytes()))
        self._stand_in = stand_in

    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name in ("PosixPath", "WindowsPath"):
            return PurePosixPath  # torch's own writer records where it wrote.
        if name in _ALLOWED.get(module, ()):
            return super().find_class(module, name)
        if self._stand_in is None:
            raise not_allowed(f"{module}.{name}")
        return self._stand_in(f"{module}.{name}")


class Reader(dcp.FileSystemReader):
    """Gives one rank a checkpoint's tensors. It makes no collective and runs no code from the files.

    `stand_in` is for the indexes of other programs: it replaces, or refuses, each name that ours never hold.
    """

    def __init__(self, folder: Path, stand_in: Callable[[str], Any] | None = None) -> None:
        super().__init__(folder)
        self.folder, self._stand_in = folder, stand_in
        try:
            index = self.read_metadata()
            self.set_up_storage_reader(index, False)
            self.entries: dict[str, Any] = {
                key: entry
                for key, entry in index.state_dict_metadata.items()
                if not isinstance(entry, dcp.BytesStorageMetadata)
            }
            self.tensors = {key: (tuple(e.size), e.properties.dtype) for key, e in self.entries.items()}
            for name in {place.relative_path for place in self.storage_data.values()}:
                if Path(name).name != name or name == "..":
                    raise ValueError(f"it points to {name}, outside the folder")
        except Exception as error:  # A damaged pickle can raise anything.
            raise UserError(f"{folder / INDEX_FILE} is unreadable ({reason(error)})") from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return _IndexUnpickler(self.folder / INDEX_FILE, self._stand_in).load()

    @contextmanager
    def opened(self, place: _StorageInfo) -> Iterator[IO[bytes]]:
        """Open one chunk as if it were a file of its own."""
        path = self.folder / place.relative_path
        if path.stat().st_size < place.offset + place.length:
            raise EOFError("it is cut short")
        with path.open("rb") as file:
            yield self._slice_file(file, place)

    def plan(self, tensors: Iterable[ShardedTensor]) -> "LoadPlanner":
        planner = LoadPlanner()
        for tensor in tensors:
            planner.add(tensor, self.entries.get(tensor.key))
        for item in planner.items:
            place = self.storage_data[item.storage_index]
            planner.by_file[place.relative_path].append(item)
        for name, items in planner.by_file.items():
            places = [self.storage_data[item.storage_index] for item in items]
            if not (path := self.folder / name).is_file():
                planner.problems.append(f"{path} is missing")
            elif path.stat().st_size < max(place.offset + place.length for place in places):
                planner.problems.append(f"{path} is cut short")
        return planner

    def fill(self, planner: "LoadPlanner") -> None:
        for rows in planner.zeros:
            rows.zero_()
        for name, items in planner.by_file.items():
            items.sort(key=lambda item: self.storage_data[item.storage_index].offset)
            try:
                self.read_data(dcp.LoadPlan(items), planner).wait()  # With `weights_only=True`.
            except pickle.UnpicklingError:  # torch's own message suggests turning the protection off.
                raise UserError(f"{self.folder / name} is damaged, or holds more than tensors") from None
            except Exception as error:
                raise UserError(f"{self.folder / name} is unreadable ({reason(error)})") from error


class LoadPlanner(dcp.DefaultLoadPlanner):
    """Lists the reads that fill some tensors, and what stands in their way."""

    def __init__(self) -> None:
        super().__init__()
        self.problems: list[str] = []
        self.items: list[dcp.ReadItem] = []
        self.by_file: dict[str, list[dcp.ReadItem]] = defaultdict(list)
        self.targets: dict[int, Tensor] = {}
        """By the identity of the read: tied weights make reads that are equal but for their targets."""
        self.zeros: list[Tensor] = []

    def add(self, tensor: ShardedTensor, entry: dcp.TensorStorageMetadata | None) -> None:
        key, shape = tensor.key, tuple(tensor.sharding.shape)
        if entry is None and tensor.sharding.is_optional:
            self.zeros.append(tensor.data)
        elif entry is None:
            self.problems.append(f"{key} is not in the checkpoint")
        elif not _has_its_shape(entry, tensor):
            self.problems.append(f"{key} has shape {tuple(entry.size)} in the checkpoint and {shape} here")
        elif tensor.sharding.is_vocabulary and not tensor.sharding.takes_rows(entry.size[0]):
            self.problems.append(
                f"{key} has {entry.size[0]} rows in the checkpoint and {shape[0]} here. If those beyond the "
                "tokens are padding, give the model its unpadded_vocab_size"
            )
        else:
            for box in boxes(tensor):
                if tensor.sharding.is_vocabulary:
                    rows = max(entry.size[0] - box.offset[0], 0)
                    self.zeros.append(box.view[rows:])
                    box = Box(box.offset, box.view[:rows])
                items = create_read_items_for_chunk_list(key, entry, [_chunk(box)])
                if sum(math.prod(item.lengths) for item in items) != box.view.numel():
                    self.problems.append(f"{key} is only partly in the checkpoint")
                self.items += items
                self.targets.update({id(item): box.view for item in items})

    def resolve_tensor(self, read_item: dcp.ReadItem) -> Tensor:
        runs = zip(read_item.dest_offsets, read_item.lengths, strict=True)
        return self.targets[id(read_item)][tuple(slice(start, start + length) for start, length in runs)]


def _has_its_shape(entry: dcp.TensorStorageMetadata, tensor: ShardedTensor) -> bool:
    """Compare the stored shape with the wanted one. A vocabulary may have another number of rows."""
    shape = tuple(tensor.sharding.shape)
    if tensor.sharding.is_vocabulary:
        shape = (*entry.size[:1], *shape[1:])
    return entry.size == shape


def _chunk(box: Box) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(box.offset), box.view.shape)
