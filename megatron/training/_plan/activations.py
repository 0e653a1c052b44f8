"""The most memory that the first rank of a pipeline stage needs beside its state."""

from functools import lru_cache

from megatron.core._kernels import _cpp
from megatron.core.pipeline_parallel._tables import Schedule
from megatron.core.transformer._costs import pieces
from megatron.core.transformer._moe_features import expert_channels
from megatron.core.transformer.moe import _costs as moe_costs
from megatron.training._flags import graphs
from megatron.training._plan.model import Model
from megatron.training._plan.run import Run

_MARGIN = 1.05
"""On the worst case, which has to cover the index tensors and statistics that go uncounted."""


def peak(model: Model, rank: int, updating: int) -> int:
    """All else, at its peak: in the passes or, for a small batch, what the optimizer needs for `updating`."""
    run = model.run
    costs = [model.chunk(chunk) for chunk in run.stages[rank]]
    passes = max(
        sum(count * cost.kept for count, cost in zip(counts, costs, strict=True))
        + costs[running].peak
        - costs[running].kept
        for running, counts in fullest_moments(run.pp, run.virtual, min(run.microbatches, 4 * run.pp), rank)
    )
    between_stages = run.scenario.stream * (run.pp > 1) * min(run.microbatches, 2)
    together = sum if _holds_a_graph(run) else max
    most = together([passes + between_stages, updating]) + _workspace(model, rank)
    return int(most * (_MARGIN if model.scenario.worst_routing and run.ep > 1 else 1))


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


def _workspace(model: Model, rank: int) -> int:
    """Count the bytes that the C++ kernels hold on to between calls. An embedding alone needs none."""
    run, s, c = model.run, model.scenario, model.run.config
    if not s.has_cpp or not any(chunk.layers or chunk.is_last for chunk in run.stages[rank]):
        return 0
    native = _cpp.extension()
    floats = [native.attention_workspace(s.keys_in_a_row, c.heads.key_size, c.heads.value_size, 1)]
    if pieces.multiplies_in_cpp(s):
        floats.append(native.multiply_workspace(1))
    if c.num_moe_experts and run.has_experts and moe_costs.uses_cpp(s):
        rows, experts = int(moe_costs.load(s).received), c.num_moe_experts // run.ep
        ffn = c.moe_ffn_hidden_size // run.etp
        sizes = rows, c.moe_router_topk, experts, expert_channels(c), ffn, c.gated_linear_unit
        floats.append(native.experts_workspace(sizes, 1))
    return 4 * max(floats)
