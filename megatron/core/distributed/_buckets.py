"""Parameters and gradients as views of flat buckets, so that one collective serves many tensors."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.core._base import stack_rows
from megatron.core._base.sharding import Placed
from megatron.core._kernels._cpp import on_huge_pages
from megatron.core._parallel import comm
from megatron.core._step import replicas

_ALIGNMENT = 64
"""Elements. Vector loads and GPU tensor cores want every tensor and shard to start on such a boundary."""


class Entry(NamedTuple):
    """All that decides which bucket a parameter goes into."""

    size: int
    is_expert: bool = False
    is_tied: bool = False
    """Another pipeline stage holds a copy of it."""
    dtype: torch.dtype | None = None
    unit: int | None = None
    """The number of the unit that it is sharded with, if it is."""

    @classmethod
    def of(cls, placed: Placed, unit: int | None = None) -> "Entry":
        is_tied = "embd" in placed.sharding.partial_over
        return cls(placed.tensor.numel(), placed.sharding.is_expert, is_tied, placed.tensor.dtype, unit)


def default_bucket_size(on_cpu: bool, data_parallel_ranks: int) -> int:
    smallest = 4_000_000 if on_cpu else 40_000_000
    return max(smallest, 1_000_000 * data_parallel_ranks)


def group_into_buckets(entries: Sequence[Entry], size: int) -> list[list[int]]:
    """Group the indices of `entries`, given in the model's order, into buckets of about `size` elements.

    Buckets and their members come in the order in which backward will complete them. A bucket has one dtype
    and one reduction group. A weight tied across stages is alone in its bucket, so that both stages shard it
    alike. A unit's buckets hold nothing else, and have no limit.
    """
    buckets: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for index in reversed(range(len(entries))):
        entry = entries[index]
        kind = entry.dtype, entry.is_expert, entry.is_tied, entry.unit
        members, filled = filling.pop(kind, ([], 0))
        if not members:
            buckets.append(members)
        members.append(index)
        if not entry.is_tied and (entry.unit is not None or filled + entry.size < size):
            filling[kind] = members, filled + entry.size
    return sorted(buckets, key=lambda members: members[-1], reverse=True)


class BucketLayout:
    """Says where tensors of these `sizes` lie in a bucket that is cut into equal runs for `owners` ranks."""

    def __init__(self, sizes: Sequence[int], owners: int) -> None:
        self.sizes = list(sizes)
        *self.starts, end = accumulate((_round_up(size, _ALIGNMENT) for size in sizes), initial=0)
        self.size = _round_up(end, owners * _ALIGNMENT)
        """With the gaps that align the members and the runs."""
        self.share = self.size // owners

    def run(self, owner: int) -> slice:
        return slice(owner * self.share, (owner + 1) * self.share)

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
        self.params: Tensor | None = None
        self._place_weights()
        self._place_gradients(grad_dtype)
        for member in self.members:
            stack_rows.follow(member.tensor)
            self._show_gradients_of_rows(member.tensor)

        self.arrived: set[str] = set()
        """The members whose gradient is complete, by name."""
        self._reduction: comm.Pending | None = None
        self._gather: comm.Pending | None = None

    def _place_weights(self) -> None:
        if not self.sharded:
            for member in self.members:
                member.tensor.data = member.tensor.detach().contiguous()
            return
        self.params = self.members[0].tensor.new_zeros(self._layout.size)
        for member, view in zip(self.members, self._views(self.params), strict=True):
            member.tensor.data = view.copy_(member.tensor.detach())

    def _place_gradients(self, dtype: torch.dtype) -> None:
        self.grads = on_huge_pages(self.members[0].tensor.new_empty(self._layout.size, dtype=dtype)).zero_()
        self._owned_grads = self.grads[self._owned]
        self._show_gradients(self._views(self.grads))

    def _show_gradients(self, gradients: Sequence[Tensor]) -> None:
        for member, gradient in zip(self.members, gradients, strict=True):
            vars(member.tensor)["main_grad"] = gradient

    def _show_gradients_of_rows(self, stack: Tensor) -> None:
        for index, row in enumerate(stack_rows.rows_of(stack)):
            vars(row)["main_grad"] = vars(stack)["main_grad"][index]

    def _views(self, flat: Tensor) -> list[Tensor]:
        """Cut a buffer of the bucket's size into the members' shapes."""
        return [
            flat[start : start + member.tensor.numel()].view(member.tensor.shape)
            for member, start in zip(self.members, self._layout.starts, strict=True)
        ]

    def _places(self) -> list[slice]:
        """Say where each member's owned elements lie in the owned run."""
        offsets = (start - self._owned.start for start in self._layout.starts)
        return [
            slice(offset + span.start, offset + span.stop) if span else slice(0, 0)
            for offset, span in zip(offsets, self.owned_ranges(), strict=True)
        ]

    def owned_weights(self) -> list[Tensor]:
        """List, for each member, the values of its `owned_ranges`."""
        spans = zip(self.members, self.owned_ranges(), strict=True)
        return [member.tensor.detach().view(-1)[span.start : span.stop] for member, span in spans]

    def owned_gradients(self) -> list[Tensor]:
        return [self._owned_grads[place] for place in self._places()]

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
        self._take_back_from_replicas()
        if self.sharded:
            self._reduction = comm.start_reduce_scatter(self.grads, self.group, in_place=True)
        else:
            self._reduction = comm.start_all_reduce(self.grads, self.group)

    def _take_back_from_replicas(self) -> None:
        for member in self.members:
            replicas.return_gradient(member.tensor)

    def finish_reduction(self, scale: float) -> None:
        """Wait until the owned run of `grads` is `scale` times the sum over the group."""
        self.start_reduction()
        assert self._reduction is not None
        self._reduction.wait()
        self._reduction, self.arrived = None, set()
        if scale != 1:
            self._owned_grads *= scale

    def start_gather(self) -> None:
        self.finish_gather()
        if self.params is not None:
            self._gather = comm.start_all_gather(self.params[self._owned], self.group, out=self.params)

    def finish_gather(self) -> None:
        if self._gather is not None:
            self._gather.wait()
            self._gather = None
