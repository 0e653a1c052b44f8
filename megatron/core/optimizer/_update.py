"""The update itself: fused kernels, over batches small enough to widen on the way.

Torch's kernels are called directly because `torch.optim` imports the compiler, at a cost of seconds.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron.core._kernels import _cpp
from megatron.core._kernels._adapters import apex
from megatron.core._step.timing import timed
from megatron.core.optimizer._shards import Shard
from megatron.core.optimizer.optimizer_config import OptimizerConfig

_Run = tuple[Shard, slice]
_Kernel = Callable[[Mapping[str, Any], list[Tensor], list[Tensor], list[list[Tensor]], int, float], None]
"""Takes a parameter group's settings, weights, gradients, moments, the step's number and the divisor."""


def update(
    config: OptimizerConfig,
    group: Mapping[str, Any],
    shards: Sequence[Shard],
    step: int,
    divisor: float,
    clear: bool,
) -> None:
    """Take step number `step` along each gradient / `divisor`, with the settings of `group`.

    `clear` leaves the gradients at zero. It needs `can_clear`.
    """
    for batch in _batches(shards):
        first, kernel = batch[0][0], _choose_kernel(config, batch[0][0], clear)
        with timed(config.timers, "optimizer-copy-to-main-grad", 1):
            grads = [shard.grad[run].to(first.dtype) for shard, run in batch]
        with timed(config.timers, "optimizer-inner-step", 1):
            masters = [shard.master[run] for shard, run in batch]
            moments = [[s.moments[kind].read(run).to(s.dtype) for s, run in batch] for kind in first.moments]
            kernel(group, masters, grads, moments, step, divisor)
            for kind, updated in zip(first.moments, moments, strict=True):
                for (shard, run), values in zip(batch, updated, strict=True):
                    shard.moments[kind].write(run, values)
        with timed(config.timers, "optimizer-copy-main-to-model-params", 1):
            if first.master is not first.weight:
                torch._foreach_copy_([shard.weight[run] for shard, run in batch], masters)


def can_clear(config: OptimizerConfig, shards: Sequence[Shard]) -> bool:
    """Whether the update can zero these gradients in passing, which spares a pass over memory."""
    return all(_runs_in_cpp(config, shard) and shard.grad.dtype == shard.dtype for shard in shards)


def _runs_in_cpp(config: OptimizerConfig, shard: Shard) -> bool:
    return config.optimizer == "adam" and config.adam_kernel != "apex" and _cpp.takes(shard.master)


def _choose_kernel(config: OptimizerConfig, shard: Shard, clear: bool) -> _Kernel:
    if _runs_in_cpp(config, shard):
        return partial(_cpp_adamw, clear=clear)
    if config.optimizer != "adam":
        return _sgd
    return apex.checked_adamw(_adamw, shard.master.device) if config.adam_kernel == "apex" else _adamw


def _batches(shards: Sequence[Shard]) -> Iterator[list[_Run]]:
    """Runs of shards. Those of one batch have weights of one dtype."""
    batch: list[_Run] = []
    size = 0
    for shard in shards:
        for run in shard.runs:
            length = run.stop - run.start
            if batch and (size + length > shard.run_limit or shard.weight.dtype != batch[0][0].weight.dtype):
                yield batch
                batch, size = [], 0
            batch.append((shard, run))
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


def _adamw(
    group: Mapping[str, Any],
    weights: list[Tensor],
    grads: list[Tensor],
    moments: list[list[Tensor]],
    step: int,
    divisor: float,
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
        grad_scale=_grad_scale(grads, divisor),
    )


def _cpp_adamw(
    group: Mapping[str, Any],
    weights: list[Tensor],
    grads: list[Tensor],
    moments: list[list[Tensor]],
    step: int,
    divisor: float,
    clear: bool,
) -> None:
    lr, (beta1, beta2) = group["lr"], group["betas"]
    rates = 1 - beta1, beta2, 1 - beta2
    move = 1 - lr * group["weight_decay"], lr / (1 - beta1**step), (1 - beta2**step) ** -0.5, group["eps"]
    for tensors in zip(weights, grads, *moments, strict=True):
        _cpp.run("adamw", (1 / divisor, *rates, *move, clear), *tensors, len(tensors[0]))
    torch.autograd.graph.increment_version(weights)


def _sgd(
    group: Mapping[str, Any],
    weights: list[Tensor],
    grads: list[Tensor],
    moments: list[list[Tensor]],
    step: int,
    divisor: float,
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
        grad_scale=_grad_scale(grads, divisor),
    )
