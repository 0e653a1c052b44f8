"""The part of each parameter that this rank updates, with its optimizer state."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

import torch
from torch import Tensor

from megatron.core._base.sharding import Placed
from megatron.core._kernels._cpp import on_huge_pages
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer._groups import Group, Groups
from megatron.core.optimizer._moments import Moment, ScaledMoment
from megatron.core.optimizer._rule import UpdateRule

CPU_RUN = 2**20
GPU_RUN = 2**26
"""Elements that are updated at a time. This bounds the fp32 copies of 16-bit gradients and moments."""
_MASTER = "fp32_param"


class Shard:
    """The elements `span` of a flattened parameter. `replica` is 0 on one of the ranks that update them."""

    def __init__(
        self, name: str, placed: Placed, span: range, weight: Tensor, grad: Tensor, replica: int, group: Group
    ) -> None:
        self.name = name
        self.placed = placed
        self.span = span
        self.replica = replica
        self.group = group
        self.weight = weight[: len(span)]
        self.grad = grad[: len(span)]
        self.dtype = _arithmetic_dtype(self.weight.dtype)
        self.master = self.weight.to(self.dtype)
        """`weight` itself, unless that has 16 bits."""
        self.has_master_copy = self.master is not self.weight

        storage = group.rule.state()
        widens = self.has_master_copy or any(stored != "fp32" for stored in storage.values())
        self.run_limit = CPU_RUN if self.weight.is_cpu and widens else GPU_RUN
        starts = range(0, len(span), self.run_limit)
        self.runs = [slice(start, min(start + self.run_limit, len(span))) for start in starts]

        self.moments = {kind: self._new_moment(stored) for kind, stored in storage.items()}
        self.kinds = [*self.moments, _MASTER] if self.has_master_copy else list(self.moments)
        """What a checkpoint needs beside the weights."""

    def scale_rows(self, factors: Tensor) -> None:
        """Multiply each row of the parameter by its factor, in the master and in the weight."""
        columns = prod(self.placed.tensor.shape[1:])
        first, skipped = divmod(self.span.start, columns)
        last = (self.span.stop - 1) // columns
        by_element = factors[first : last + 1, None].to(self.dtype).expand(-1, columns).flatten()
        self.master.mul_(by_element[skipped : skipped + len(self.span)])
        if self.has_master_copy:
            self.weight.copy_(self.master)

    def state(self) -> dict[str, Tensor]:
        state = {kind: moment.values() for kind, moment in self.moments.items()}
        if self.has_master_copy:
            state[_MASTER] = self.master
        return state

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        for kind, moment in self.moments.items():
            for run in self.runs:
                moment.write(run, state[kind][run])
        if self.has_master_copy:
            self.master.copy_(state[_MASTER])

    def sharded_state(self) -> dict[str, ShardedTensor]:
        key, sharding = self.placed.key, self.placed.sharding
        return {
            kind: ShardedTensor(f"optimizer.state.{kind}.{key}", data, sharding, self.replica, self.span)
            for kind, data in self.state().items()
        }

    def _new_moment(self, stored: str) -> Moment:
        data = torch.empty_like(self.weight, dtype=_storage_dtype(stored, self.weight.dtype))
        if stored == "fp16":
            return ScaledMoment(data.zero_(), self.runs)
        return Moment(on_huge_pages(data).zero_())


def state_bytes(rule: UpdateRule, weight_dtype: torch.dtype) -> dict[str, int]:
    """Return the bytes that each kind of the rule's state takes for one element, a master weight included."""
    dtypes = {kind: _storage_dtype(stored, weight_dtype) for kind, stored in rule.state().items()}
    if _arithmetic_dtype(weight_dtype) != weight_dtype:
        dtypes[_MASTER] = _arithmetic_dtype(weight_dtype)
    return {kind: dtype.itemsize for kind, dtype in dtypes.items()}


def owned_shards(groups: Groups, chunks: Sequence[DistributedDataParallel]) -> Iterator[Shard]:
    """Yield this rank's shards. Padding rows are left out, so that no count or norm depends on the layout."""
    for number, chunk in enumerate(chunks):
        for bucket in chunk.buckets:
            runs = bucket.owned_ranges(), bucket.owned_weights(), bucket.owned_gradients()
            for placed, owned, weight, grad in zip(bucket.members, *runs, strict=True):
                span = range(owned.start, min(owned.stop, _unpadded_size(placed)))
                if span:
                    replica = chunk.pg_collection.replica(
                        placed.sharding, count_data_parallel=not bucket.sharded
                    )
                    name = f"{number}.{placed.name}"
                    yield Shard(name, placed, span, weight, grad, replica, groups.of(placed))


def _arithmetic_dtype(weight_dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(weight_dtype, torch.float32)


def _storage_dtype(stored: str, weight_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of a moment. That of a float64 weight is not narrowed to fp32."""
    return {"fp32": _arithmetic_dtype(weight_dtype), "bf16": torch.bfloat16, "fp16": torch.float16}[stored]


def _unpadded_size(placed: Placed) -> int:
    return sum(prod(run.stop - run.start for run in piece.local) for piece in placed.sharding.pieces())
