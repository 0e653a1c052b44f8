"""Save and load a sharded state dict: nested dicts and lists, with ShardedTensors and ShardedObjects.

Every other leaf is common state, the same on all ranks. `_tensors` is imported on first use, because
`torch.distributed.checkpoint` takes about as long to import as torch.
"""

import json
import math
import os
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.core._base.errors import Problems, UserError
from megatron.core._base.sharding import Sharding
from megatron.core.dist_checkpointing import _format
from megatron.core.dist_checkpointing._ranks import is_first_rank, on_every_rank, on_first_rank, reason
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

__all__ = [
    "get_default_load_sharded_strategy",
    "get_default_save_sharded_strategy",
    "load",
    "load_common_state_dict",
    "load_tensors_metadata",
    "save",
]


def save(
    sharded_state_dict: Mapping[Any, Any],
    checkpoint_dir: str | os.PathLike[str],
    sharded_strategy: Any = None,
    common_strategy: Any = None,
    validate_access_integrity: bool = True,
    async_sharded_save: bool = False,
) -> None:
    """Write a checkpoint, on all ranks. One already in the folder is replaced once the new one is written.

    Common state is taken from rank 0. There is one format, so the strategies have no effect. Without
    `validate_access_integrity` a tensor may be saved in part; loading what is absent is then an error.
    """
    from megatron.core.dist_checkpointing import _tensors

    if async_sharded_save:
        raise UserError("async_sharded_save is not supported. Leave it out to save synchronously.")
    folder = Path(checkpoint_dir)
    staging, failure = folder / ".staging", f"Cannot save to {folder}"
    encoder = _format.Encoder()
    shares = on_every_rank(failure, lambda: _json_share(sharded_state_dict, encoder))
    tensors = [leaf for leaf in _format.sharded_leaves(sharded_state_dict) if isinstance(leaf, ShardedTensor)]
    tensors += [_whole(key, tensor) for key, tensor in encoder.tensors.items() if is_first_rank()]
    written = [tensor for tensor in tensors if _is_main(tensor)]

    def begin() -> None:
        common = {"state": shares[0].state, "objects": _join(shares, validate_access_integrity)}
        _format.refuse_other_formats(folder)
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        _format.write_synced(staging / _format.COMMON_FILE, json.dumps(common, indent=1, allow_nan=False))
        _format.write_synced(staging / _format.MARKER_FILE, json.dumps(_format.MARKER, indent=1))

    try:
        on_first_rank(failure, begin)
        _tensors.write(tensors, written, staging, whole=validate_access_integrity, failure=failure)
        on_first_rank(failure, lambda: _move_up(staging))
    finally:
        if is_first_rank():
            shutil.rmtree(staging, ignore_errors=True)


def load(
    sharded_state_dict: Mapping[Any, Any],
    checkpoint_dir: str | os.PathLike[str],
    sharded_strategy: Any = None,
    common_strategy: Any = None,
    validate_access_integrity: bool = True,
) -> dict[Any, Any]:
    """Fill each ShardedTensor's `data` in place, on all ranks, casting to its dtype and skipping padding.

    Returns all the common state, with the data of the sharded leaves in their places. No rank fills
    anything unless the checkpoint holds what every rank asks for. The last three arguments have no effect.
    """
    failure = f"Cannot load {checkpoint_dir}"
    planned: list[_Load] = []
    on_every_rank(failure, lambda: planned.append(_Load(sharded_state_dict, Path(checkpoint_dir))))
    on_every_rank(failure, planned[0].fill)
    return planned[0].state


def load_common_state_dict(checkpoint_dir: str | os.PathLike[str]) -> dict[Any, Any]:
    """The state that was not sharded. Any one rank may call this."""
    planned = _Load({}, Path(checkpoint_dir))
    planned.fill()
    return planned.state


def _load_json_state(folder: Path) -> dict[Any, Any]:
    """The common state without reading a shard: its plain tensors have no values."""
    return _Load({}, folder).state


class _TensorMetadata(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def global_shape(self) -> tuple[int, ...]:
        """Megatron's name for it."""
        return self.shape


def load_tensors_metadata(
    checkpoint_dir: str | os.PathLike[str], sharded_strategy: Any = None
) -> dict[str, _TensorMetadata]:
    """The whole `shape` and the `dtype` of each sharded tensor, by key. Any one rank may call this."""
    from megatron.core.dist_checkpointing._tensors import Reader

    _format.check_marker(Path(checkpoint_dir))
    stored = Reader(Path(checkpoint_dir)).tensors
    return {
        k: _TensorMetadata(*v) for k, v in stored.items() if not k.startswith(_format.PLAIN_TENSOR_PREFIX)
    }


class _OnlyStrategy:
    """Stands where Megatron passes a strategy."""


def get_default_save_sharded_strategy(backend: str = "torch_dist", version: int = 1) -> _OnlyStrategy:
    """There is one format, so this has no effect."""
    return _OnlyStrategy()


def get_default_load_sharded_strategy(checkpoint_dir: str | os.PathLike[str] | None = None) -> _OnlyStrategy:
    """There is one format, so this has no effect."""
    return _OnlyStrategy()


class _Share(NamedTuple):
    """What one rank has for `common.json`."""

    state: Any
    plain_tensors: list[str]
    objects: list[tuple[ShardedObject, bool]]
    """Encoded, and whether this is the copy to write."""


def _json_share(state: Mapping[Any, Any], encoder: _format.Encoder) -> _Share:
    if not isinstance(state, Mapping):
        raise UserError(f"the state has to be a dict, not a {type(state).__name__}")
    common = encoder.common(state)
    objects = [
        (ShardedObject(leaf.key, encoder.object(leaf), leaf.global_shape, leaf.global_offset), _is_main(leaf))
        for leaf in _format.sharded_leaves(state)
        if isinstance(leaf, ShardedObject)
    ]
    if encoder.problems:
        raise Problems(encoder.problems)
    return _Share(common if is_first_rank() else None, list(encoder.tensors), objects)


def _join(shares: list[_Share], whole: bool) -> dict[str, Any]:
    """The sharded objects of all ranks by name. Refuses state that would be lost or ambiguous."""
    lost = {key for share in shares for key in share.plain_tensors} - set(shares[0].plain_tensors)
    problems = [
        f"{key.removeprefix(_format.PLAIN_TENSOR_PREFIX)} is a plain tensor that rank 0 lacks; "
        "make it a ShardedTensor"
        for key in sorted(lost)
    ]
    written = [leaf for share in shares for leaf, is_main in share.objects if is_main]
    problems += [
        f"{name} has {count} copies with replica_id 0"
        for name, count in Counter(map(_name, written)).items()
        if count > 1
    ]
    counts = Counter(leaf.key for leaf in written)
    for leaf in (leaf for share in shares for leaf, _ in share.objects):
        if whole and counts[leaf.key] < (total := math.prod(leaf.global_shape)):
            problems.append(f"{leaf.key} has {counts[leaf.key]} of its {total} elements with replica_id 0")
    if problems:
        raise Problems(problems)
    return {_name(leaf): leaf.data for leaf in written}


def _move_up(staging: Path) -> None:
    """The marker goes first and comes last, so a mixture of two checkpoints never passes for one."""
    folder = staging.parent
    (folder / _format.MARKER_FILE).unlink(missing_ok=True)
    for path in list(folder.glob("__*.distcp")):
        path.unlink()
    for path in sorted(staging.iterdir(), key=lambda path: path.name == _format.MARKER_FILE):
        path.replace(folder / path.name)


class _Load:
    """One rank's load, checked against the checkpoint. The tensors of `state` have values after `fill`."""

    def __init__(self, request: Mapping[Any, Any], folder: Path) -> None:
        from megatron.core.dist_checkpointing._tensors import Reader

        _format.check_marker(folder)
        self._reader = Reader(folder)
        self._tensors = [leaf for leaf in _format.sharded_leaves(request) if isinstance(leaf, ShardedTensor)]
        self._problems: list[str] = []
        stored = _format.read_json(folder / _format.COMMON_FILE)
        try:
            common = dict(_format.decode(stored["state"], self._allocate))
            self._objects = dict(stored["objects"])
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{folder / _format.COMMON_FILE} is unreadable ({reason(error)})") from None
        self.state = _format.merge(common, request, self._value)
        self._planner = self._reader.plan(self._tensors)
        if problems := self._planner.problems + self._problems:
            raise Problems(list(dict.fromkeys(problems)))

    def fill(self) -> None:
        self._reader.fill(self._planner)

    def _allocate(self, key: str) -> Tensor:
        shape, dtype = self._reader.tensors[key]
        self._tensors.append(_whole(key, torch.empty(shape, dtype=dtype, device="cpu")))
        return self._tensors[-1].data

    def _value(self, leaf: _format.Sharded) -> Any:
        if isinstance(leaf, ShardedTensor):
            return leaf.data
        if _name(leaf) not in self._objects:
            self._problems.append(f"{_name(leaf)} is not in the checkpoint")
        return _format.decode(self._objects.get(_name(leaf)), self._allocate)


def _whole(key: str, tensor: Tensor) -> ShardedTensor:
    return ShardedTensor(key, tensor, Sharding(tuple(tensor.shape)))


def _is_main(leaf: _format.Sharded) -> bool:
    return not any(leaf.replica_id) if isinstance(leaf.replica_id, tuple) else leaf.replica_id == 0


def _name(leaf: ShardedObject) -> str:
    offset, shape = (".".join(map(str, values)) for values in (leaf.global_offset, leaf.global_shape))
    return f"{leaf.key}/shard_{offset}_{shape}"
