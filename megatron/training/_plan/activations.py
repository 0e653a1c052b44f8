"""The most memory that the first rank of a pipeline stage needs beside its state."""

from functools import lru_cache
from typing import NamedTuple

from megatron.core._kernels import _cpp
from megatron.core.pipeline_parallel._tables import Pair, Schedule, WeightPass, passes
from megatron.core.transformer._costs.cost import HELD
from megatron.core.transformer._moe_features import expert_channels
from megatron.core.transformer.moe import _costs as moe_costs
from megatron.training._flags import graphs
from megatron.training._plan import replicas, sharded, timing
from megatron.training._plan.model import Model
from megatron.training._plan.run import Run

_MARGIN = 1.05
"""On the worst case, which has to cover the index tensors and statistics that go uncounted."""


def peak(model: Model, schedule: Schedule, rank: int, updating: int) -> int:
    """Count it in the passes or, for a small batch, what the optimizer needs for `updating`."""
    run = model.run
    between_stages = run.scenario.stream * min(run.microbatches, 2) if run.pp > 1 else 0
    chunks = run.stages[rank]
    copies = replicas.slot_bytes(run, chunks) + sharded.gathered_bytes(run, chunks, schedule.paired)
    in_passes = _in_passes(model, schedule, rank) + between_stages + copies
    most = in_passes + updating if _holds_a_graph(run) else max(in_passes, updating)
    most += _workspace(model, rank) * (2 if schedule.paired else 1)  # Each thread has one.
    return int(most * (_MARGIN if model.scenario.worst_routing and run.ep > 1 else 1))


def _in_passes(model: Model, schedule: Schedule, rank: int) -> float:
    chunks = model.run.stages[rank]
    costs = [model.chunk(chunk) for chunk in chunks]
    held = [cost.backward.get(HELD, 0) if schedule.split else 0 for cost in costs]
    # A pair's forward pass takes a layer's memory before its backward pass has freed one.
    beside = max((model.layer(kind).kept for chunk in chunks for kind in set(chunk.layers)), default=0)

    def bytes_at(moment: Moment) -> float:
        under_way = sum(count * cost.kept for count, cost in zip(moment.under_way, costs, strict=True))
        waiting = sum(count * size for count, size in zip(moment.waiting, held, strict=True))
        running = costs[moment.running]
        alone = under_way + waiting + running.peak - running.kept
        return alone + beside if moment.is_paired else alone

    return max(map(bytes_at, fullest_moments(timing.shortened(schedule), rank)))


def _holds_a_graph(run: Run) -> bool:
    """Say whether a CUDA graph keeps the memory of the passes during the optimizer's step."""
    return not run.device.is_cpu and graphs.is_asked_for(run.args) and not graphs.obstacle(run.args)


class Moment(NamedTuple):
    """The counts are of micro-batches, in each chunk."""

    running: int
    """The chunk."""
    is_paired: bool
    under_way: tuple[int, ...]
    """Between their forward and their backward pass."""
    waiting: tuple[int, ...]
    """For their weight pass."""


@lru_cache(maxsize=4096)
def fullest_moments(schedule: Schedule, rank: int) -> set[Moment]:
    """List the rank's moments at which its memory may peak."""
    under_way, waiting, moments = [0] * schedule.chunks, [0] * schedule.chunks, set()
    for action in schedule.table(rank):
        if isinstance(action, WeightPass):
            waiting[action.stage // schedule.ranks] -= 1
        for work in passes(action):
            chunk, is_paired = work.stage // schedule.ranks, isinstance(action, Pair)
            if not work.is_backward:
                under_way[chunk] += 1
            moments.add(Moment(chunk, is_paired, tuple(under_way), tuple(waiting)))
            if not work.is_backward:
                continue
            under_way[chunk] -= 1
            if schedule.split:
                waiting[chunk] += 1
                moments.add(Moment(chunk, is_paired, tuple(under_way), tuple(waiting)))
    most = max(sum(moment.under_way + moment.waiting) for moment in moments)
    return {moment for moment in moments if sum(moment.under_way + moment.waiting) == most}


def _workspace(model: Model, rank: int) -> int:
    """Count the bytes that the C++ kernels hold on to between calls. An embedding alone needs none."""
    run, s, c = model.run, model.scenario, model.run.config
    if not s.has_cpp or not any(chunk.layers or chunk.is_last for chunk in run.stages[rank]):
        return 0
    native = _cpp.extension()
    floats = [native.attention_workspace(s.keys_in_a_row, c.heads.key_size, c.heads.value_size, 1)]
    rows = s.tokens
    if any(chunk.is_last for chunk in run.stages[rank]):  # The output layer's gradient may be taller.
        rows = max(rows, s.vocabulary_rows[1])
    if _cpp.multiplies_faster(c.params_dtype, rows, c.hidden_size):
        floats.append(native.multiply_workspace(1))
    if c.num_moe_experts and run.has_experts and moe_costs.uses_cpp(s):
        rows, experts = int(moe_costs.load(s).received), c.num_moe_experts // run.ep
        ffn = c.moe_ffn_hidden_size // run.etp
        sizes = rows, c.moe_router_topk, experts, expert_channels(c), ffn, c.gated_linear_unit
        floats.append(native.experts_workspace(sizes, 1))
    return 4 * max(floats)
