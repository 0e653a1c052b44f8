"""The leaves of a sharded state dict: what a rank holds, and where it lies in the whole."""

from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._base.sharding import Sharding, Split

__all__ = ["ShardedObject", "ShardedTensor"]


@dataclass(eq=False)
class ShardedTensor:
    """Holds a rank's part of the tensor that the checkpoint calls `key`. A rank may have several parts."""

    key: str
    data: Tensor = field(repr=False)
    sharding: Sharding
    replica_id: int | tuple[int, ...] = 0
    """Which copy of this part it is. Only copy 0 (or all zeros) is written; every copy is loaded."""
    flat_range: range | None = None
    """If given, `data` is 1-D and holds just this range of the flattened local tensor."""

    @classmethod
    def from_rank_offsets(
        cls,
        key: str,
        data: Tensor,
        *rank_offsets: tuple[int, int, int],
        replica_id: int | tuple[int, ...] = 0,
    ) -> Self:
        """Each `(dim, index, parts)` says that `data` is part `index` of `parts` equal ones along `dim`."""
        shape, splits = list(data.shape), {}
        for dim, index, parts in rank_offsets:
            if not (0 <= dim < data.ndim and 0 <= index < parts) or dim in splits:
                raise UserError(
                    f"{key}: rank offsets {rank_offsets} do not fit a tensor of shape {tuple(data.shape)}. "
                    "Give each split dimension once, as (dim, index, parts) with 0 <= index < parts."
                )
            shape[dim] *= parts
            splits[dim] = Split("", dim, index, parts)
        return cls(key, data, Sharding(tuple(shape), tuple(splits.values())), replica_id)


@dataclass(eq=False)
class ShardedObject:
    """Holds the element at `global_offset` of an array of small values, such as generators' states."""

    key: str
    data: Any
    global_shape: tuple[int, ...]
    global_offset: tuple[int, ...]
    replica_id: int | tuple[int, ...] = 0
