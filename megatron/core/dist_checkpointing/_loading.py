"""Checks one rank's request against a checkpoint, and then fills it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.core._base.errors import Problems, UserError
from megatron.core.dist_checkpointing import _format
from megatron.core.dist_checkpointing._ranks import reason
from megatron.core.dist_checkpointing.mapping import ShardedTensor


def load_json_state(folder: Path) -> dict[Any, Any]:
    """Read the common state without opening a shard, so that its plain tensors have no values."""
    return Load({}, folder).state


class Load:
    """Plans one rank's load, or raises its problems. The tensors of `state` have values after `fill`."""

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
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"{folder / _format.COMMON_FILE} is unreadable ({reason(error)})") from None
        self.state = _format.merge(common, request, self._value)
        self._planner = self._reader.plan(self._tensors)
        if problems := self._planner.problems + self._problems:
            raise Problems(list(dict.fromkeys(problems)))

    def fill(self) -> None:
        self._reader.fill(self._planner)

    def _allocate(self, key: str) -> Tensor:
        shape, dtype = self._reader.tensors[key]
        self._tensors.append(_format.as_sharded(key, torch.empty(shape, dtype=dtype, device="cpu")))
        return self._tensors[-1].data

    def _value(self, leaf: _format.Sharded) -> Any:
        if isinstance(leaf, ShardedTensor):
            return leaf.data
        if _format.object_name(leaf) not in self._objects:
            self._problems.append(f"{_format.object_name(leaf)} is not in the checkpoint")
        return _format.decode(self._objects.get(_format.object_name(leaf)), self._allocate)
