"""Changing a loaded weight across its rows, where a rank may hold only a flat run of it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from megatron.core import parallel_state
from megatron.core._parallel import comm
from megatron.core.dist_checkpointing import ShardedTensor


@contextmanager
def in_its_shape(tensor: ShardedTensor) -> Iterator[Tensor]:
    """Yield the rank's part of the weight, to be changed in place. Of a sharded weight it is a collective."""
    if tensor.flat_range is None:
        yield tensor.data
        return
    joined = tensor.data.new_zeros(tensor.sharding.local_shape)
    own = joined.view(-1)[tensor.flat_range.start : tensor.flat_range.stop].copy_(tensor.data)
    yield comm.all_reduce(joined, parallel_state.default_groups().data_parallel_group(tensor.sharding))
    tensor.data.copy_(own)
