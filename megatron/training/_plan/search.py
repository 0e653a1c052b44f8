"""Other settings for the same model and global batch: those that fit, fastest first."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator

from megatron.core._base.divisors import divisors
from megatron.core._base.errors import ConfigError
from megatron.core._base.options import defaults, options
from megatron.core._base.roles import Role
from megatron.core._parallel.layout import world_misfits
from megatron.core._step.batch_schedule import BatchSchedule
from megatron.training._flags import schedules, validation
from megatron.training._flags.args import FLAG_GROUPS, Args
from megatron.training._flags.run import check_sequence_split
from megatron.training._flags.spellings import Spellings
from megatron.training._plan import sharded, speedups
from megatron.training._plan.plan import Plan
from megatron.training._plan.run import Run
from megatron.training._plan.speedups import Change

_MOST_STAGES, _MOST_DOUBLINGS = 32, 10
_FINALISTS = 20
"""The layouts for which the faster schedules are played."""
_WORTH_A_CHANGE = 0.99
"""Of the step's time."""
_SHORTEST_CONTEXT_SHARE, _SHORTEST_WORTH_SPLITTING = 64, 8192
_FULL: Change = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
_SHARDED: Change = {
    "use_megatron_fsdp": True,
    "data_parallel_sharding_strategy": "optim_grads_params",
    "use_distributed_optimizer": True,
}
_UNSHARDED: Change = {"use_megatron_fsdp": False, "use_torch_fsdp2": False}
_OF_THE_EXPERT_GROUPS = "world_size", "expert_model_parallel_size", "expert_tensor_parallel_size"
_NO_RECOMPUTATION = defaults({Role.RECOMPUTATION}, *FLAG_GROUPS)
_UNPLACED = defaults({Role.PLACEMENT}, *FLAG_GROUPS)
UNSPLIT: Change = {
    **_UNPLACED,
    **_NO_RECOMPUTATION,
    **_UNSHARDED,
    **speedups.NONE,
    "tensor_model_parallel_size": 1,
    "context_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": None,
    "sequence_parallel": False,
}
"""Sets aside what `layouts` chooses."""


def attempt(run: Run, change: Change) -> Run | None:
    """Return the changed run, if the trainer would take it with the same global batch."""
    c = Args(**vars(run.args) | change)
    sizes = {
        "tp": c.tensor_model_parallel_size,
        "cp": c.context_parallel_size,
        "pp": c.pipeline_model_parallel_size,
        "ep": c.expert_model_parallel_size,
        "etp": c.expert_tensor_parallel_size,
    }
    if any(world_misfits(c.world_size, sizes, validation.rank_order(c))):
        return None
    dp = c.world_size // (sizes["tp"] * sizes["cp"] * sizes["pp"])
    if c.global_batch_size % (dp * c.micro_batch_size):
        return None
    if any(check_sequence_split(c)):
        return None
    try:
        BatchSchedule(**schedules.batch_settings(c, dp))
        return run.changed(**change)
    except ConfigError:
        return None


def largest_micro_batch(plan: Plan) -> Plan | None:
    """Plan the largest micro-batch size that fits and divides the global batch."""
    run, best = plan.run, None
    for size in divisors(run.args.global_batch_size // run.dp):
        if (changed := attempt(run, {"micro_batch_size": size})) and (trial := Plan(changed, plan)).fits:
            best = trial
    return best


def layouts(run: Run, budget: float | None = None) -> list[Plan]:
    """List the fastest within `budget` bytes, each with its best micro-batch, recomputation and schedule."""
    budget = budget or run.device.usable_memory
    common = _UNPLACED | _NO_RECOMPUTATION | _UNSHARDED | speedups.NONE | {"micro_batch_size": 1}
    for splits_context in (run.args.seq_length > _SHORTEST_WORTH_SPLITTING, True):
        runs = (attempt(run, common | layout) for layout in _candidates(run, splits_context))
        if plans := [plan for changed in runs if changed for plan in _whole_and_sharded(changed)]:
            break
    finalists = sorted((plan for plan in plans if plan.peak <= budget), key=lambda plan: plan.rough_seconds)
    return sorted((_sped_up(plan, budget) for plan in finalists[:_FINALISTS]), key=lambda plan: plan.seconds)


def _sped_up(best: Plan, budget: float) -> Plan:
    for way in speedups.WAYS:
        start = best
        for changed in filter(None, (attempt(start.run, change) for change in way(start))):
            trial = Plan(changed)
            if trial.peak <= budget and trial.seconds < _WORTH_A_CHANGE * best.seconds:
                best = trial
    return best


def _candidates(run: Run, splits_context: bool) -> Iterator[Change]:
    """Yield the layouts worth planning.

    TP stays within a node. Experts are split by width only once there are too few of them.
    """
    c, world = run.args, run.args.world_size
    sizes, experts = divisors(world), c.num_moe_experts or 1
    tps = [tp for tp in sizes if tp <= min(run.device.node_size, 8)]
    longest_cp = max(c.seq_length // _SHORTEST_CONTEXT_SHARE, 1) if splits_context else 1
    cps = [cp for cp in sizes if cp <= longest_cp]
    pps = [pp for pp in sizes if pp <= min(c.num_layers, _MOST_STAGES)]
    splits = [(ep, 1) for ep in divisors(experts)] + [(experts, etp) for etp in tps[1:] if experts > 1]
    for tp, cp, pp in itertools.product(tps, cps, pps):
        dp, spare = divmod(world, tp * cp * pp)
        if spare or c.global_batch_size % dp or (cp > 8 and c.seq_length // cp < _SHORTEST_WORTH_SPLITTING):
            continue
        for (ep, etp), placement in itertools.product(splits, _placements(run, pp)):
            if world % (ep * etp * pp) == 0:
                yield placement | {
                    "tensor_model_parallel_size": tp,
                    "context_parallel_size": cp,
                    "pipeline_model_parallel_size": pp,
                    "expert_model_parallel_size": ep,
                    "expert_tensor_parallel_size": etp if c.num_moe_experts else tp,
                    "sequence_parallel": tp > 1 and c.seq_length % (tp * cp) == 0,
                    "use_distributed_optimizer": c.use_distributed_optimizer or world > tp * pp,
                    **({"moe_token_dispatcher_type": _dispatcher(run)} if ep * etp > 1 else {}),
                }


def _dispatcher(run: Run) -> str:
    return run.args.moe_token_dispatcher_type.replace("allgather", "alltoall")


def _placements(run: Run, pp: int) -> Iterator[Change]:
    """Yield the pipeline without virtual stages, and with 2 or 4."""
    layers, depths = run.args.num_layers, run.args.mtp_num_layers or 0
    counts = [1]
    if 1 < pp <= layers // 2:
        counts.append(4 if layers >= 4 * pp else 2)
    for chunks in counts:
        layout = _uneven_layout(layers, depths, pp * chunks) if layers % (pp * chunks) else None
        yield {
            "virtual_pipeline_model_parallel_size": chunks if chunks > 1 else None,
            "pipeline_model_parallel_layout": layout,
        }


def _uneven_layout(layers: int, depths: int, stages: int) -> str:
    """Spell a layout for layers that do not divide evenly.

    The loss counts as a layer. Those left over go to the middle, which has no embedding.
    """

    def letters(count: int) -> str:
        return "t" * count if count < 4 else f"t*{count}"

    each, more = divmod(layers + depths + 1, stages)
    counts = [each + (0 < stage <= more) for stage in range(stages - 1)]
    runs = [(letters(count), len(list(same))) for count, same in itertools.groupby(counts)]
    middle = "".join(f"({stage}|)*{times}" if times > 1 else f"{stage}|" for stage, times in runs)
    return f"E{middle}{letters(layers - sum(counts))}{'m' * depths}L"


def _recomputations(run: Run) -> list[Change]:
    """List the ways to recompute.

    Each keeps less than the one before. A fused attention kernel alone is not worth running twice.
    """
    c = run.args
    mlps = sorted({"moe" if is_moe else "mlp" for is_moe in run.config.moe_layer_pattern})
    choices = [["core_attn"], ["core_attn", *mlps]] if run.config.heads.are_expanded else [mlps]
    changes: list[Change] = [
        {"recompute_granularity": "selective", "recompute_modules": modules} for modules in choices
    ]
    repeatable = {"fp8_recipe": "tensorwise"} if c.fp8 and c.fp8_recipe == "delayed" else {}
    return [change | repeatable for change in (*changes, _FULL)]


def _whole_and_sharded(run: Run) -> Iterator[Plan]:
    """Yield the run's best plan with whole weights, and perhaps one with sharded ones.

    Sharded weights cost traffic, so they are tried in place of a pipeline, and only if memory is short.
    """
    if whole := _tuned(run):
        yield whole
    if run.pp > 1 or (whole and not whole.run.args.recompute_granularity):
        return
    if (changed := attempt(run, _SHARDED)) and sharded.is_sharded(changed) and (plan := _tuned(changed)):
        yield plan


def _tuned(run: Run) -> Plan | None:
    """Choose the least recomputation that fits, then the micro-batch size that is fastest."""
    if _surely_too_large(run) or (best := Plan(run)).lasting > run.device.usable_memory:
        return None
    trials = (Plan(changed, best) for change in _recomputations(run) if (changed := attempt(run, change)))
    if not (fitting := next((plan for plan in itertools.chain([best], trials) if plan.fits), None)):
        return None
    for size in divisors(run.microbatches)[1:]:
        changed = attempt(fitting.run, {"micro_batch_size": size})
        if not changed or not (trial := Plan(changed, best)).fits:
            break
        if trial.rough_seconds > _WORTH_A_CHANGE * fitting.rough_seconds:
            break
        fitting = trial
    return fitting


def _surely_too_large(run: Run) -> bool:
    kinds = Counter(run.inventory.kinds)
    layers = sum(count * sum(w.size for w in run.layer_weights(kind)) for kind, count in kinds.items())
    sharers = max(run.groups["dp_cp"], run.groups["expt_dp"]) if sharded.is_sharded(run) else 1
    return layers / (run.pp * sharers) * (run.width + run.grad_width) > run.device.usable_memory


def remedies(plan: Plan, budget: float) -> list[Plan]:
    """Find runs that need at most `budget` bytes: by one small change, by several, or by another layout."""
    run, c = plan.run, plan.run.args
    smaller = [size for size in divisors(c.global_batch_size // run.dp) if size < c.micro_batch_size]
    # Each way lists its changes from the mildest to the strongest.
    costly: list[list[Change]] = [
        [{"micro_batch_size": size} for size in reversed(smaller)],
        [_NO_RECOMPUTATION | change for change in _recomputations(run)],
        [speedups.NONE] if plan.schedule.paired or plan.schedule.split else [],
        [_SHARDED] if run.pp == 1 else [],
    ]
    free: list[list[Change]] = [
        [{"use_distributed_optimizer": True}],
        [{"sequence_parallel": True}] if run.tp > 1 else [],
        [{"moe_token_dispatcher_type": _dispatcher(run)}],
    ]
    if singles := [trial for way in costly + free if (trial := _first_within(run, way, budget))]:
        return singles
    together = itertools.accumulate((way[-1] for way in free + costly if way), operator.or_)
    if trial := _first_within(run, together, budget):
        return [trial]
    return layouts(run, budget)[:3]


def _first_within(run: Run, changes: Iterable[Change], budget: float) -> Plan | None:
    trials = (Plan(changed) for change in changes if (changed := attempt(run, change)))
    return next((trial for trial in trials if trial.peak <= budget), None)


def on_more_ranks(run: Run) -> Plan | None:
    """Find the best layout of the first doubling of the ranks on which any fits."""
    if run.device.is_cpu:  # They would share the same memory.
        return None
    for doubling in range(1, _MOST_DOUBLINGS):
        larger = run.changed(world_size=run.args.world_size << doubling)
        if plans := layouts(larger):
            return plans[0]
    return None


def flags(given: Run, wanted: Run, always: tuple[str, ...] = ()) -> tuple[list[str], list[str]]:
    """List the words to append to the command line of `given`, and the flags to remove, to get `wanted`."""
    old, new, named = vars(given.args), vars(wanted.args), given.args._line.given
    # Defaults that follow other flags have to be stated once those change.
    is_batch_stated = "global_batch_size" in named or new["step_batch_size_schedule"]
    if not is_batch_stated and given.dp * old["micro_batch_size"] != wanted.dp * new["micro_batch_size"]:
        always += ("global_batch_size",)
    if wanted.tp != given.tp and new["num_moe_experts"]:
        always += ("expert_tensor_parallel_size",)
    is_spread_anew = any(old[name] != new[name] for name in _OF_THE_EXPERT_GROUPS)
    if is_spread_anew and "moe_token_dispatcher_type" not in named and wanted.sends_tokens:
        always += ("moe_token_dispatcher_type",)
    if any(old[name] and not new[name] for name in _UNSHARDED):
        always += ("use_distributed_optimizer",)
    if any(old[name] != new[name] for name in _UNPLACED):
        always += ("virtual_pipeline_model_parallel_size",)
    if any(old[name] != new[name] for name in defaults({Role.RECOMPUTATION}, Spellings)):
        always += ("recompute_granularity", "recompute_modules")
    add: list[str] = []
    drop: list[str] = []
    for field, declared in options(*FLAG_GROUPS):
        name, value, before = field.name, new[field.name], old[field.name]
        if field.default is True:  # Its flag turns it off.
            value, before = not value, not before
        if value is None or value is False:
            is_in_force = wanted.tp > 1 if name == "sequence_parallel" else bool(before)
            if name in named and is_in_force:
                drop.append(declared.flags[0])
        elif value != before or name in always:
            add.append(declared.flags[0])
            if isinstance(value, list):
                add += map(str, value)
            elif value is not True:
                add.append(str(value))
    return add, drop
