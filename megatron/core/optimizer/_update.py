"""Hands a group's shards to its rule, in batches small enough to widen to fp32 on the way."""

from collections.abc import Iterator, Sequence

import torch

from megatron.core._step.timing import timed
from megatron.core.optimizer._rule import Batch, Settings, UpdateRule
from megatron.core.optimizer._shards import Shard
from megatron.core.timers import Timers

_Run = tuple[Shard, slice]


def update(
    rule: UpdateRule,
    settings: Settings,
    shards: Sequence[Shard],
    *,
    step: int,
    divisor: float,
    clear_gradients: bool,
    timers: Timers | None,
) -> None:
    """Take step number `step` along each gradient / `divisor`."""
    for runs in _batches(shards):
        with timed(timers, "optimizer-copy-to-main-grad", 1):
            batch = as_batch(runs, step, divisor, clear_gradients)
        with timed(timers, "optimizer-inner-step", 1):
            rule.update(batch, settings)
            masters, state = batch.weights, batch.state
            del batch  # Or its widened gradients would outlive the making of the next batch's.
            for kind, updated in state.items():
                for (shard, run), values in zip(runs, updated, strict=True):
                    shard.moments[kind].write(run, values)
        with timed(timers, "optimizer-copy-main-to-model-params", 1):
            if runs[0][0].has_master_copy:
                torch._foreach_copy_([shard.weight[run] for shard, run in runs], masters)


def as_batch(runs: Sequence[_Run], step: int, divisor: float, clear_gradients: bool = False) -> Batch:
    """Show runs of one group's shards to its rule. What is stored in 16 bits is copied to fp32."""
    return Batch(
        parameters=[shard.placed for shard, _ in runs],
        weights=[shard.master[run] for shard, run in runs],
        raw_gradients=[shard.grad[run].to(shard.dtype) for shard, run in runs],
        state={
            kind: [shard.moments[kind].read(run).to(shard.dtype) for shard, run in runs]
            for kind in runs[0][0].moments
        },
        divisor=divisor,
        step=step,
        clear_gradients=clear_gradients,
    )


def can_clear_gradients(shard: Shard) -> bool:
    """Say whether the update can zero this gradient in passing, which spares a pass over memory."""
    rule_sees_a_copy = shard.grad.dtype != shard.dtype
    return not rule_sees_a_copy and shard.group.rule.can_clear_gradients(shard.master)


def _batches(shards: Sequence[Shard]) -> Iterator[list[_Run]]:
    """Yield the shards' runs in batches, each with weights of one dtype."""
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
