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
        first = runs[0][0]
        with timed(timers, "optimizer-copy-to-main-grad", 1):
            gradients = [shard.for_rule(shard.grad[run].to(shard.dtype)) for shard, run in runs]
        with timed(timers, "optimizer-inner-step", 1):
            masters = [shard.for_rule(shard.master[run]) for shard, run in runs]
            state = {
                kind: [shard.for_rule(shard.moments[kind].read(run).to(shard.dtype)) for shard, run in runs]
                for kind in first.moments
            }
            batch = Batch(
                parameters=[shard.placed for shard, _ in runs],
                weights=masters,
                state=state,
                raw_gradients=gradients,
                divisor=divisor,
                step=step,
                clear_gradients=clear_gradients,
            )
            rule.update(batch, settings)
            del batch  # Or its widened copies would outlive the making of the next batch's.
            for kind, updated in state.items():
                for (shard, run), values in zip(runs, updated, strict=True):
                    shard.moments[kind].write(run, values.flatten())
        with timed(timers, "optimizer-copy-main-to-model-params", 1):
            if first.has_master_copy:
                torch._foreach_copy_([shard.for_rule(shard.weight[run]) for shard, run in runs], masters)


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
