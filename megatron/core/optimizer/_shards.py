"""The part of each parameter that this rank updates, with its optimizer state."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from megatron.core._sharding import Placed
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.optimizer.optimizer_config import _DTYPES, OptimizerConfig

MASTER = "fp32_param"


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
        self.moments = {
            kind: torch.zeros_like(self.weight, dtype=self.dtype if stored == "fp32" else _DTYPES[stored])
            for kind, stored in _moment_dtypes(config).items()
        }

    @property
    def state(self) -> dict[str, Tensor]:
        """What a checkpoint needs beside the weights."""
        return self.moments if self.master is self.weight else self.moments | {MASTER: self.master}

    def sharded_state(self) -> dict[str, ShardedTensor]:
        key, sharding = self.placed.key, self.placed.sharding
        return {
            kind: ShardedTensor(f"optimizer.state.{kind}.{key}", data, sharding, self.replica, self.span)
            for kind, data in self.state.items()
        }


def owned_shards(config: OptimizerConfig, chunks: Sequence[Any]) -> Iterator[Shard]:
    """Padding rows are left out, so that no count or norm depends on the layout."""
    for number, chunk in enumerate(chunks):
        for bucket in chunk._buckets:
            for placed, owned in zip(bucket.members, bucket.owned_ranges(), strict=True):
                if span := range(owned.start, min(owned.stop, _unpadded_size(placed))):
                    replica = chunk.pg_collection._replica(placed.sharding, not bucket.sharded)
                    yield Shard(config, f"{number}.{placed.name}", placed, span, replica)


def _unpadded_size(placed: Placed) -> int:
    return sum(prod(run.stop - run.start for run in piece.local) for piece in placed.sharding.pieces())


def _moment_dtypes(config: OptimizerConfig) -> dict[str, Any]:
    if config.optimizer == "adam":
        return {"exp_avg": config.exp_avg_dtype, "exp_avg_sq": config.exp_avg_sq_dtype}
    return {"momentum_buffer": "fp32"} if config.sgd_momentum else {}
