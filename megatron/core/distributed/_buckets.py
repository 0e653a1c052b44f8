"""Parameters and gradients as views of flat buckets, so that one collective serves many tensors."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from megatron.core._base.sharding import Placed
from megatron.core._kernels._cpp import on_huge_pages
from megatron.core._parallel import comm

_ALIGNMENT = 64
"""Elements. Vector loads and GPU tensor cores want every tensor and shard to start on such a boundary."""


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Bucket:
    """Gives each parameter a `main_grad`. If `sharded`, each rank of `group` owns an equal run."""

    def __init__(
        self, members: Sequence[Placed], grad_dtype: torch.dtype, group: comm.Group, sharded: bool
    ) -> None:
        self.members, self.group, self.sharded = list(members), group, sharded
        *self._starts, end = accumulate((_round_up(m.tensor.numel(), _ALIGNMENT) for m in members), initial=0)
        owners = comm.size(group) if sharded else 1
        share = _round_up(end, owners * _ALIGNMENT) // owners
        first = comm.rank(group) * share if sharded else 0
        self._owned = slice(first, first + share)
        self.grads = on_huge_pages(members[0].tensor.new_empty(owners * share, dtype=grad_dtype)).zero_()
        self.params = members[0].tensor.new_zeros(owners * share) if sharded else None
        for member, start in zip(members, self._starts, strict=True):
            parameter, place = member.tensor, slice(start, start + member.tensor.numel())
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
        """For each member, the elements of its flattened tensor that this rank updates."""
        return [
            range(member.tensor.numel())[max(self._owned.start - start, 0) : max(self._owned.stop - start, 0)]
            for member, start in zip(self.members, self._starts, strict=True)
        ]

    @property
    def is_reducing(self) -> bool:
        return self._reduction is not None

    @property
    def is_complete(self) -> bool:
        return len(self.arrived) == len(self.members)

    def start_reduction(self) -> None:
        if self._reduction is None and self.sharded:
            self._reduction = comm.start_reduce_scatter(self.grads, self.group, in_place=True)
        elif self._reduction is None:
            self._reduction = comm.start_all_reduce(self.grads, self.group)

    def finish_reduction(self, scale: float) -> None:
        """Afterwards the owned run of `grads` is `scale` times the sum over the group."""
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


def group_into_buckets(parameters: Sequence[Placed], size: int) -> list[list[Placed]]:
    """Buckets of about `size` elements, in the order in which backward will complete them.

    A bucket has one dtype and one reduction group. A weight tied across stages is alone in its bucket, so
    that both stages shard it alike.
    """
    filling: dict[object, list[Placed]] = {}
    buckets = []
    for placed in reversed(parameters):
        is_tied = "embd" in placed.sharding.partial_over
        kind = placed.tensor.dtype, placed.sharding.is_expert, is_tied
        bucket = filling.setdefault(kind, [])
        bucket.append(placed)
        if is_tied or sum(member.tensor.numel() for member in bucket) >= size:
            buckets.append(filling.pop(kind))
    order = {id(placed): index for index, placed in enumerate(parameters)}
    return sorted([*buckets, *filling.values()], key=lambda bucket: -order[id(bucket[-1])])
