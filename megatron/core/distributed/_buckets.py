"""Parameters and gradients as views of flat buckets, so that one collective serves many tensors."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from megatron.core._base.sharding import Placed
from megatron.core._kernels._cpp import on_huge_pages
from megatron.core._parallel import comm

_ALIGNMENT = 64
"""Elements. Vector loads and GPU tensor cores want every tensor and shard to start on such a boundary."""


class Entry(NamedTuple):
    """All that decides which bucket a parameter goes into."""

    size: int
    is_expert: bool = False
    is_tied: bool = False
    """Another pipeline stage holds a copy of it."""
    dtype: torch.dtype | None = None

    @classmethod
    def of(cls, placed: Placed) -> "Entry":
        is_tied = "embd" in placed.sharding.partial_over
        return cls(placed.tensor.numel(), placed.sharding.is_expert, is_tied, placed.tensor.dtype)


def default_bucket_size(on_cpu: bool, data_parallel_ranks: int) -> int:
    smallest = 4_000_000 if on_cpu else 40_000_000
    return max(smallest, 1_000_000 * data_parallel_ranks)


def group_into_buckets(entries: Sequence[Entry], size: int) -> list[list[int]]:
    """Group the indices of `entries`, given in the model's order, into buckets of about `size` elements.

    Buckets and their members come in the order in which backward will complete them. A bucket has one dtype
    and one reduction group. A weight tied across stages is alone in its bucket, so that both stages shard it
    alike.
    """
    buckets: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for index in reversed(range(len(entries))):
        entry = entries[index]
        kind = entry.dtype, entry.is_expert, entry.is_tied
        members, filled = filling.pop(kind, ([], 0))
        if not members:
            buckets.append(members)
        members.append(index)
        if not entry.is_tied and filled + entry.size < size:
            filling[kind] = members, filled + entry.size
    return sorted(buckets, key=lambda members: members[-1], reverse=True)


class BucketLayout:
    """Says where tensors of these `sizes` lie in a bucket that is cut into equal runs for `owners` ranks."""

    def __init__(self, sizes: Sequence[int], owners: int) -> None:
        self.sizes = list(sizes)
        *self.starts, end = accumulate((_round_up(size, _ALIGNMENT) for size in sizes), initial=0)
        self.size = _round_up(end, owners * _ALIGNMENT)
        """With the gaps that align the members and the runs."""
        self._share = self.size // owners

    def run(self, owner: int) -> slice:
        return slice(owner * self._share, (owner + 1) * self._share)

    def owned_ranges(self, owner: int) -> list[range]:
        """List, for each member, the elements of its flattened tensor that lie in the owner's run."""
        run = self.run(owner)
        return [
            range(size)[max(run.start - start, 0) : max(run.stop - start, 0)]
            for size, start in zip(self.sizes, self.starts, strict=True)
        ]


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Bucket:
    """Gives each parameter a `main_grad`. If `sharded`, each rank of `group` owns an equal run."""

    def __init__(
        self, members: Sequence[Placed], grad_dtype: torch.dtype, group: comm.Group, sharded: bool
    ) -> None:
        self.members = list(members)
        self.group = group
        self.sharded = sharded
        self.owners = comm.size(group) if sharded else 1
        self._owner = comm.rank(group) if sharded else 0
        self._layout = BucketLayout([member.tensor.numel() for member in members], self.owners)
        self._owned = self._layout.run(self._owner)

        like = members[0].tensor
        self.grads = on_huge_pages(like.new_empty(self._layout.size, dtype=grad_dtype)).zero_()
        self.params = like.new_zeros(self._layout.size) if sharded else None
        for member, start in zip(members, self._layout.starts, strict=True):
            parameter = member.tensor
            place = slice(start, start + parameter.numel())
            vars(parameter)["main_grad"] = self.grads[place].view(parameter.shape)
            if self.params is None:
                parameter.data = parameter.detach().contiguous()
            else:
                parameter.data = self.params[place].view(parameter.shape).copy_(parameter.detach())

        self.arrived: set[str] = set()
        """The members whose gradient is complete, by name."""
        self._reduction: comm.Pending | None = None
        self._gather: comm.Pending | None = None

    def owned_ranges(self) -> list[range]:
        """List, for each member, the elements of its flattened tensor that this rank updates."""
        return self.ranges_of(self._owner)

    def ranges_of(self, owner: int) -> list[range]:
        """List the same for any of the `owners`."""
        return self._layout.owned_ranges(owner)

    @property
    def is_reducing(self) -> bool:
        return self._reduction is not None

    @property
    def is_complete(self) -> bool:
        return len(self.arrived) == len(self.members)

    def start_reduction(self) -> None:
        if self.is_reducing:
            return
        if self.sharded:
            self._reduction = comm.start_reduce_scatter(self.grads, self.group, in_place=True)
        else:
            self._reduction = comm.start_all_reduce(self.grads, self.group)

    def finish_reduction(self, scale: float) -> None:
        """Wait until the owned run of `grads` is `scale` times the sum over the group."""
        self.start_reduction()
        assert self._reduction is not None
        self._reduction.wait()
        self._reduction, self.arrived = None, set()
        if scale != 1:
            self.grads[self._owned] *= scale

    def start_gather(self) -> None:
        self.finish_gather()
        if self.params is not None:
            self._gather = comm.start_all_gather(self.params[self._owned], self.group, out=self.params)

    def finish_gather(self) -> None:
        if self._gather is not None:
            self._gather.wait()
            self._gather = None
