"""The update itself: torch's fused kernels, over batches small enough to widen on the way.

The kernels are called directly because `torch.optim` imports the compiler, at a cost of seconds.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.core._timing import timed
from megatron.core.optimizer._shards import Shard
from megatron.core.optimizer.optimizer_config import OptimizerConfig

_CPU_BATCH, _GPU_BATCH = 2**20, 2**26
"""Elements. This bounds the fp32 copies of 16-bit gradients and moments."""

_Run = tuple[Shard, slice]


def update(
    config: OptimizerConfig, group: Mapping[str, Any], shards: Sequence[Shard], step: int, divisor: float
) -> None:
    """Take step number `step` along each gradient / `divisor`, with the settings of `group`."""
    for batch in _batches(shards):
        first = batch[0][0]
        with timed(config.timers, "optimizer-copy-to-main-grad", 1):
            grads = [shard.grad[run].to(first.dtype) for shard, run in batch]
        with timed(config.timers, "optimizer-inner-step", 1):
            masters = [shard.master[run] for shard, run in batch]
            stored = [[shard.moments[kind][run] for shard, run in batch] for kind in first.moments]
            moments = [[tensor.to(first.dtype) for tensor in tensors] for tensors in stored]
            kernel = _adamw if config.optimizer == "adam" else _sgd
            kernel(group, masters, grads, moments, step, _grad_scale(grads, divisor))
            for narrow, wide in zip(stored, moments, strict=True):
                _narrow(narrow, wide)
        with timed(config.timers, "optimizer-copy-main-to-model-params", 1):
            _narrow([shard.weight[run] for shard, run in batch], masters)


def _batches(shards: Sequence[Shard]) -> Iterator[list[_Run]]:
    """Runs of shards. Those of one batch have weights of one dtype."""
    batch: list[_Run] = []
    size = 0
    for shard in shards:
        limit = _CPU_BATCH if shard.weight.is_cpu else _GPU_BATCH
        for start in range(0, len(shard.span), limit):
            length = min(limit, len(shard.span) - start)
            if batch and (size + length > limit or shard.weight.dtype != batch[0][0].weight.dtype):
                yield batch
                batch, size = [], 0
            batch.append((shard, slice(start, start + length)))
            size += length
    if batch:
        yield batch


def _grad_scale(grads: list[Tensor], divisor: float) -> Tensor | None:
    """The divisor that the kernel should apply in passing. It takes only fp32, so float64 is divided here."""
    if divisor == 1:
        return None
    if grads[0].dtype == torch.float64:
        torch._foreach_div_(grads, divisor)
        return None
    return grads[0].new_full((), divisor)


def _narrow(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets[0].dtype != sources[0].dtype:
        torch._foreach_copy_(targets, sources)


def _adamw(
    group: Mapping[str, Any],
    weights: list[Tensor],
    grads: list[Tensor],
    moments: list[list[Tensor]],
    step: int,
    grad_scale: Tensor | None,
) -> None:
    steps = [weights[0].new_full((), step, dtype=torch.float32)] * len(weights)
    torch._fused_adamw_(
        weights,
        grads,
        moments[0],
        moments[1],
        [],
        steps,
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=False,
        grad_scale=grad_scale,
    )


def _sgd(
    group: Mapping[str, Any],
    weights: list[Tensor],
    grads: list[Tensor],
    moments: list[list[Tensor]],
    step: int,
    grad_scale: Tensor | None,
) -> None:
    torch._fused_sgd_(
        weights,
        grads,
        moments[0] if moments else [],
        weight_decay=group["weight_decay"],
        momentum=group["momentum"],
        lr=group["lr"],
        dampening=0.0,
        nesterov=False,
        maximize=False,
        is_first_step=False,  # Momentum that starts at zero needs no special first step.
        grad_scale=grad_scale,
    )
