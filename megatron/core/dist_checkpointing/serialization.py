"""Save and load a sharded state dict: nested dicts and lists, with ShardedTensors and ShardedObjects.

Every other leaf is common state, the same on all ranks. `_tensors` is imported on first use, because
`torch.distributed.checkpoint` takes about as long to import as torch.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megatron.core._base.errors import UserError
from megatron.core.dist_checkpointing import _checksums, _format
from megatron.core.dist_checkpointing._draft import Draft
from megatron.core.dist_checkpointing._loading import Load
from megatron.core.dist_checkpointing._ranks import is_first_rank, on_every_rank, on_first_rank
from megatron.core.dist_checkpointing._saving import write_state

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
    if async_sharded_save:
        raise UserError("async_sharded_save is not supported. Leave it out to save synchronously.")
    folder = Path(checkpoint_dir)
    draft, failure = Draft.inside(folder), f"Cannot save to {folder}"

    def prepare() -> None:
        _format.refuse_other_formats(folder)
        draft.discard()

    def remove_earlier() -> None:
        """The marker goes first and comes last, so a mixture of two checkpoints never passes for one."""
        (folder / _format.MARKER_FILE).unlink(missing_ok=True)
        (folder / _checksums.FILE).unlink(missing_ok=True)
        for path in list(folder.glob("__*.distcp")):
            path.unlink()

    on_first_rank(failure, prepare)
    try:
        write_state(sharded_state_dict, draft.path, failure, whole=validate_access_integrity)
        on_first_rank(failure, lambda: draft.publish(remove_earlier, markers=[_format.MARKER_FILE]))
    finally:
        if is_first_rank():
            draft.discard()


def load(
    sharded_state_dict: Mapping[Any, Any],
    checkpoint_dir: str | os.PathLike[str],
    sharded_strategy: Any = None,
    common_strategy: Any = None,
    validate_access_integrity: bool = True,
) -> dict[Any, Any]:
    """Load a checkpoint on all ranks, into the `data` of each ShardedTensor.

    That is filled in place, casting to its dtype and skipping padding.

    Returns all the common state, with the data of the sharded leaves in their places. No rank fills
    anything unless the checkpoint holds what every rank asks for. The last three arguments have no effect.
    """
    failure = f"Cannot load {checkpoint_dir}"
    _checksums.require_whole(Path(checkpoint_dir), failure)
    planned: list[Load] = []
    on_every_rank(failure, lambda: planned.append(Load(sharded_state_dict, Path(checkpoint_dir))))
    on_every_rank(failure, planned[0].fill)
    return planned[0].state


def load_common_state_dict(checkpoint_dir: str | os.PathLike[str]) -> dict[Any, Any]:
    """Read the state that was not sharded. Any one rank may call this."""
    planned = Load({}, Path(checkpoint_dir))
    planned.fill()
    return planned.state


class _TensorMetadata(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def global_shape(self) -> tuple[int, ...]:
        """Megatron calls the shape by this name."""
        return self.shape


def load_tensors_metadata(
    checkpoint_dir: str | os.PathLike[str], sharded_strategy: Any = None
) -> dict[str, _TensorMetadata]:
    """Read the whole `shape` and the `dtype` of each sharded tensor, by key. Any one rank may call this."""
    from megatron.core.dist_checkpointing._tensors import Reader

    _format.check_marker(Path(checkpoint_dir))
    stored = Reader(Path(checkpoint_dir)).tensors
    return {
        key: _TensorMetadata(shape, dtype)
        for key, (shape, dtype) in stored.items()
        if not key.startswith(_format.PLAIN_TENSOR_PREFIX)
    }


class _OnlyStrategy:
    """Stands where Megatron passes a strategy."""


def get_default_save_sharded_strategy(backend: str = "torch_dist", version: int = 1) -> _OnlyStrategy:
    """Return a placeholder to pass to `save`. There is one format, so it has no effect."""
    return _OnlyStrategy()


def get_default_load_sharded_strategy(checkpoint_dir: str | os.PathLike[str] | None = None) -> _OnlyStrategy:
    """Return a placeholder to pass to `load`. There is one format, so it has no effect."""
    return _OnlyStrategy()
