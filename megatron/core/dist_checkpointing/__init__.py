"""Checkpoints that are saved by any number of ranks and loaded by any other, in any layout."""

from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.serialization import (
    load,
    load_common_state_dict,
    load_tensors_metadata,
    save,
)

__all__ = [
    "ShardedObject",
    "ShardedTensor",
    "load",
    "load_common_state_dict",
    "load_tensors_metadata",
    "save",
]
