"""The part of each parameter that this rank updates, with its optimizer state."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from megatron.core._base.sharding import Placed
from megatron.core._kernels._cpp import on_huge_pages
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.optimizer._moments import Moment, ScaledMoment
from megatron.core.optimizer.optimizer_config import OptimizerConfig

_MASTER = "fp32_param"
CPU_RUN, GPU_RUN = 2**20, 2**26


class Shard:
    """The elements `span` of a flattened parameter. `replica` is 0 on one of the ranks that update them."""

    def __init__(self, config: OptimizerConfig, name: str, placed: Placed, span: range, replica: int) -> None:
        self.name, self.placed, self.span, self.replica = name, placed, span, replica
        self.weight = placed.tensor.detach().view(-1)[span.start : span.stop]
        self.grad = vars(placed.tensor)["main_grad"].view(-1)[span.start : span.stop]
        self.dtype = torch.promote_types(self.weight.dtype, torch.float32)
        """Of the update's arithmetic."""
        self.master = self.weight.to(self.dtype)
        """`weight` itself, unless that has 16 bits."""
        widens = self.master is not self.weight or set(_moment_dtypes(config).values()) - {"fp32"}
        self.run_limit = limit = CPU_RUN if self.weight.is_cpu and widens else GPU_RUN
        """Elements updated at a time. This bounds the fp32 copies of 16-bit gradients and moments."""
        self.runs = [slice(start, min(start + limit, len(span))) for start in range(0, len(span), limit)]
        self.moments = {kind: self._new_moment(stored) for kind, stored in _moment_dtypes(config).items()}
        self.kinds = [*self.moments, *([] if self.master is self.weight else [_MASTER])]
        """What a checkpoint needs beside the weights."""

    def state(self) -> dict[str, Tensor]:
        return {kind: self.master if kind == _MASTER else self.moments[kind].values() for kind in self.kinds}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        for kind, moment in self.moments.items():
            for run in self.runs:
                moment.write(run, state[kind][run])
        if _MASTER in self.kinds:
            self.master.copy_(state[_MASTER])

    def sharded_state(self) -> dict[str, ShardedTensor]:
        key, sharding = self.placed.key, self.placed.sharding
        return {
            kind: ShardedTensor(f"optimizer.state.{kind}.{key}", data, sharding, self.replica, self.span)
            for kind, data in self.state().items()
        }

    def _new_moment(self, stored: str) -> Moment:
        if stored == "fp16":
            return ScaledMoment(torch.zeros_like(self.weight, dtype=torch.float16), self.runs)
        dtype = torch.bfloat16 if stored == "bf16" else self.dtype
        return Moment(on_huge_pages(torch.empty_like(self.weight, dtype=dtype)).zero_())


def owned_shards(config: OptimizerConfig, chunks: Sequence[Any]) -> Iterator[Shard]:
    """Padding rows are left out, so that no count or norm depends on the layout."""
    for number, chunk in enumerate(chunks):
        for bucket in chunk.buckets:
            for placed, owned in zip(bucket.members, bucket.owned_ranges(), strict=True):
                if span := range(owned.start, min(owned.stop, _unpadded_size(placed))):
                    replica = chunk.pg_collection.replica(placed.sharding, not bucket.sharded)
                    yield Shard(config, f"{number}.{placed.name}", placed, span, replica)


def _unpadded_size(placed: Placed) -> int:
    return sum(prod(run.stop - run.start for run in piece.local) for piece in placed.sharding.pieces())


def _moment_dtypes(config: OptimizerConfig) -> dict[str, Any]:
    if config.optimizer == "adam":
        return {"exp_avg": config.exp_avg_dtype, "exp_avg_sq": config.exp_avg_sq_dtype}
    return {"momentum_buffer": "fp32"} if config.sgd_momentum else {}
