"""The state that the first rank of each pipeline stage holds, and what its update needs."""

from typing import NamedTuple

from megatron.core.optimizer._rules import RULES
from megatron.training._plan import matrices, sharded
from megatron.training._plan.run import Chunk, Run
from megatron.training._plan.weights import Bucket


class State(NamedTuple):
    """Bytes that last for the whole run."""

    weights: int
    gradients: int
    optimizer: int


def state(run: Run, chunks: tuple[Chunk, ...]) -> State:
    buckets = [bucket for chunk in chunks for bucket in sharded.buckets(run, chunk)]
    of_gradients = sum(_kept(run, bucket) for bucket in buckets)
    held = of_gradients if sharded.frees_weights(run) else sum(bucket.size for bucket in buckets)
    if not run.args.use_distributed_optimizer:  # Then only the gradients live in the buckets.
        held = sum(weight.size for chunk in chunks for weight in run.weights(chunk))
    optimizer = sum(owned * sum(widths) for owned, widths in _by_rule(run, buckets))
    return State(held * run.width, of_gradients * run.grad_width, optimizer)


def _kept(run: Run, bucket: Bucket) -> int:
    """Count the elements that stay on a rank. Of a unit's bucket, a rank keeps one run."""
    return bucket.size if bucket.unit is None else bucket.size // run.groups[bucket.group]


def _by_rule(run: Run, buckets: list[Bucket]) -> list[tuple[int, list[int]]]:
    """List the elements that each update rule has on this rank, and the bytes of each kind of its state."""
    owned = sum(bucket.owned for bucket in buckets)
    if not run.rule.fallback:
        return [(owned, run.optimizer_widths(run.rule))]
    of_matrices = sum(bucket.owned_of_matrices for bucket in buckets)
    fallback = RULES[run.rule.fallback](run.rule.config)
    return [
        (of_matrices, run.optimizer_widths(run.rule)),
        (owned - of_matrices, run.optimizer_widths(fallback)),
    ]


def update(run: Run, chunks: tuple[Chunk, ...]) -> int:
    """Count the most bytes that the optimizer's step needs beside the state."""
    buckets = [bucket for chunk in chunks for bucket in sharded.buckets(run, chunk)]
    widened = (_widened(run, owned, widths) for owned, widths in _by_rule(run, buckets))
    return max(*widened, matrices.temporary_bytes(run, chunks))


def _widened(run: Run, owned: int, widths: list[int]) -> int:
    """Count the bytes of the update's fp32 copies.

    The optimizer widens 16-bit gradients and moments by batches, of which two are briefly alive.
    """
    gradients, moments = int(run.grad_width < 4), sum(width < 4 for width in widths)
    batch = min(owned, run.update_batch)
    return 4 * ((gradients + moments) * batch + max(gradients, moments) * min(owned - batch, batch))
