"""The most tensor memory that the first rank of each pipeline stage holds in a step."""

from functools import lru_cache
from typing import NamedTuple

from megatron.core._kernels import _cpp
from megatron.core.optimizer._shards import CPU_RUN, GPU_RUN
from megatron.core.pipeline_parallel._tables import Schedule
from megatron.training._flags import graphs
from megatron.training._plan import experts, pieces
from megatron.training._plan.attention import keys_in_a_row
from megatron.training._plan.model import Model
from megatron.training._plan.run import Chunk, Run

_MARGIN = 1.05
"""On the worst case, which has to cover the index tensors and statistics that go uncounted."""


class State(NamedTuple):
    """Bytes that last for the whole run."""

    weights: int
    gradients: int
    optimizer: int


def state(run: Run, chunks: tuple[Chunk, ...]) -> State:
    buckets = [bucket for chunk in chunks for bucket in run.buckets(chunk)]
    held = padded = sum(bucket.size for bucket in buckets)
    if not run.args.use_distributed_optimizer:  # Then only the gradients live in the buckets.
        held = sum(weight.size for chunk in chunks for weight in run.weights(chunk))
    owned = sum(bucket.owned for bucket in buckets)
    return State(held * run.width, padded * run.grad_width, owned * run.optimizer_width)


def activations(model: Model, rank: int, lasting: State) -> int:
    """All else, at its peak: in the passes or, for a small batch, in the optimizer's step."""
    run = model.run
    costs = [model.chunk(chunk) for chunk in run.stages[rank]]
    passes = max(
        sum(count * cost.kept for count, cost in zip(counts, costs, strict=True))
        + costs[running].peak
        - costs[running].kept
        for running, counts in fullest_moments(run.pp, run.virtual, min(run.microbatches, 4 * run.pp), rank)
    )
    between_stages = run.stream * (run.pp > 1) * min(run.microbatches, 2)
    together = sum if _holds_a_graph(run) else max
    most = together([passes + between_stages, _update(run, lasting)]) + _workspace(run, rank, model.worst)
    return int(most * (_MARGIN if model.worst and run.ep > 1 else 1))


def _holds_a_graph(run: Run) -> bool:
    """A CUDA graph keeps the memory of the passes during the optimizer's step."""
    return not run.device.is_cpu and graphs.is_asked_for(run.args) and not graphs.obstacle(run.args)


@lru_cache(maxsize=4096)
def fullest_moments(
    ranks: int, chunks: int, microbatches: int, rank: int
) -> set[tuple[int, tuple[int, ...]]]:
    """Each is the chunk that runs, and how many micro-batches every chunk has under way."""
    counts, moments = [0] * chunks, set()
    for work in Schedule(ranks, chunks, microbatches).table(rank):
        running = work.stage // ranks
        counts[running] += not work.is_backward
        moments.add((running, tuple(counts)))
        counts[running] -= work.is_backward
    most = max(sum(counts) for _, counts in moments)
    return {(running, counts) for running, counts in moments if sum(counts) == most}


def _workspace(run: Run, rank: int, worst: bool) -> int:
    """The bytes that the C++ kernels hold on to between calls. An embedding alone needs none."""
    if not run.has_cpp or not any(chunk.layers or chunk.is_last for chunk in run.stages[rank]):
        return 0
    c, native = run.args, _cpp.extension()
    latent = c.qk_head_dim + c.qk_pos_emb_head_dim, c.v_head_dim
    head_sizes = latent if c.multi_latent_attention else (c.kv_channels, c.kv_channels)
    floats = [native.attention_workspace(keys_in_a_row(run), *head_sizes, 1)]
    if pieces.multiplies_in_cpp(run):
        floats.append(native.multiply_workspace(1))
    if "moe" in run.layers and experts.uses_cpp(run):
        shape = c.num_moe_experts // run.ep, c.hidden_size, c.moe_ffn_hidden_size // run.etp
        sizes = int(experts.load(run, worst).received), c.moe_router_topk, *shape, c.swiglu
        floats.append(native.experts_workspace(sizes, 1))
    return 4 * max(floats)


def _update(run: Run, lasting: State) -> int:
    """The optimizer widens 16-bit gradients and moments by batches, of which two are briefly alive."""
    gradients, moments = int(run.grad_width < 4), sum(width < 4 for width in run.moment_widths)
    owned = lasting.optimizer // max(run.optimizer_width, 1)
    batch = min(owned, CPU_RUN if run.device.is_cpu else GPU_RUN)
    return 4 * ((gradients + moments) * batch + max(gradients, moments) * min(owned - batch, batch))
