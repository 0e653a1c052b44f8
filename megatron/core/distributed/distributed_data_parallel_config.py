"""How gradients and parameters travel between data-parallel ranks."""

from collections.abc import Iterator
from dataclasses import dataclass

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role

__all__ = ["DistributedDataParallelConfig"]


def _check_overlap(c: "DistributedDataParallelConfig") -> Iterator[str]:
    if c.overlap_param_gather and not c.use_distributed_optimizer:
        yield "--overlap-param-gather needs --use-distributed-optimizer; add that, or drop it."


@dataclass(kw_only=True)
class DistributedDataParallelConfig(Config):
    """Data parallelism."""

    use_distributed_optimizer: bool = option(
        False, "Split optimizer state and master weights over the DP ranks.", role=Role.LAYOUT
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

    _rules = (_check_overlap,)
