"""How gradients and parameters travel between data-parallel ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role

__all__ = ["DistributedDataParallelConfig"]


class Sharded(IntEnum):
    """What data-parallel ranks split among them. Each includes those before it."""

    NOTHING = 0
    STATE = 1
    GRADIENTS = 2
    WEIGHTS = 3


STRATEGIES = dict(zip(("no_shard", "optim", "optim_grads", "optim_grads_params"), Sharded, strict=True))


def asked_for(c: "DistributedDataParallelConfig") -> Sharded:
    """Read the FSDP fields, which may not have been checked yet."""
    if c.use_megatron_fsdp:
        return STRATEGIES.get(c.data_parallel_sharding_strategy, Sharded.NOTHING)
    return Sharded.WEIGHTS if c.use_torch_fsdp2 else Sharded.NOTHING


def _check_overlap(c: "DistributedDataParallelConfig") -> Iterator[str]:
    if c.overlap_param_gather and not (c.use_distributed_optimizer or c.use_megatron_fsdp):
        yield "--overlap-param-gather needs --use-distributed-optimizer; add that, or drop it."


@dataclass(kw_only=True)
class DistributedDataParallelConfig(Config):
    """Data parallelism.

    Says what the data-parallel ranks split among them, and how gradients and weights travel.
    """

    use_distributed_optimizer: bool = option(
        False, "Split optimizer state and master weights over the DP ranks.", role=Role.LAYOUT
    )
    use_megatron_fsdp: bool = option(
        False, "Split what --data-parallel-sharding-strategy names over the DP ranks.", role=Role.LAYOUT
    )
    use_torch_fsdp2: bool = option(
        False, "The same as --use-megatron-fsdp with optim_grads_params.", role=Role.LAYOUT
    )
    data_parallel_sharding_strategy: str = option(
        "optim_grads_params",
        "With --use-megatron-fsdp: nothing, the optimizer's state, also gradients, or also weights.",
        role=Role.LAYOUT,
        choices=tuple(STRATEGIES),
    )
    overlap_grad_reduce: bool = option(
        False, "Reduce each bucket of gradients while backward goes on.", role=Role.SPEED
    )
    overlap_param_gather: bool = option(
        False, "Gather updated weights while the next forward pass begins.", role=Role.SPEED
    )
    bucket_size: int | None = option(
        None,
        "Elements in a gradient bucket. Default: 1M per DP rank, at least 40M on GPUs and 4M on CPUs.",
        role=Role.SPEED,
        flags=("--ddp-bucket-size",),
        min=1,
    )
    grad_reduce_in_fp32: bool = option(
        False,
        "Accumulate and reduce gradients in fp32. --bf16 implies it.",
        role=Role.PRECISION,
        flags=("--accumulate-allreduce-grads-in-fp32",),
    )
    check_for_nan_in_grad: bool = False
    """Raise an error for a non-finite gradient, instead of only skipping the step."""

    # Megatron's speed settings. They are accepted and have no effect here.
    average_in_collective: bool = False
    align_param_gather: bool = False
    gradient_reduce_div_fusion: bool = True
    suggested_communication_unit_size: int | None = None
    fsdp_double_buffer: bool = False
    outer_dp_sharding_strategy: str = "no_shard"

    _rules = (_check_overlap,)

    def __post_init__(self) -> None:
        self.use_distributed_optimizer |= asked_for(self) >= Sharded.STATE
        super().__post_init__()
