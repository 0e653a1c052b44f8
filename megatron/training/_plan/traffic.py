"""What one rank sends in a step, with balanced routing and ring collectives.

Left out are single numbers, such as the gradient's norm, and what is gathered for the log.
"""

from typing import NamedTuple

from megatron.core.transformer._costs.cost import Work, scaled, total
from megatron.core.transformer._costs.pieces import exchanged, summed
from megatron.core.transformer.moe import _costs as moe_costs
from megatron.training._flags.args import Args
from megatron.training._plan import devices, matrices, replicas, sharded
from megatron.training._plan.model import Model
from megatron.training._plan.run import Chunk, Run

AXES = {"tp": "TP", "cp": "CP", "pp": "PP", "tp_ep": "EP", "dp_cp": "DP", "expt_dp": "expert DP"}
"""By the field of `ProcessGroupCollection` that carries nearly all of each."""


class Traffic(NamedTuple):
    bytes: float
    messages: float
    """Collectives, or sends."""


def per_step(args: Args) -> dict[str, Traffic]:
    """Count the traffic for the mean pipeline stage of the run that this process is part of."""
    model = Model(Run(args, args.padded_vocab_size, devices.in_use()))
    stages = [of_stage(model, chunks) for chunks in model.run.stages]
    return by_axis(model.run, scaled(total(*stages), 1 / len(stages)))


def of_stage(model: Model, chunks: tuple[Chunk, ...]) -> Work:
    passes = scaled(per_microbatch(model, chunks), model.run.microbatches)
    return total(passes, after_backward(model.run, chunks))


def per_microbatch(model: Model, chunks: tuple[Chunk, ...]) -> Work:
    """Add up what one micro-batch sends and computes."""
    return total(*(work for c in map(model.chunk, chunks) for work in (c.forward, c.tail, c.backward)))


def after_backward(run: Run, chunks: tuple[Chunk, ...]) -> Work:
    """Count gradients, new weights, the totals for the routers' buffers, and Muon's matrices and FLOPs."""
    c = run.args
    reduction = sharded.at_step_end if sharded.is_sharded(run) else _of_whole_buckets
    works = [matrices.work(run, chunks), reduction(run, chunks)]
    if c.num_moe_experts:
        is_moe = run.config.moe_layer_pattern
        routers = sum(is_moe[kind] for chunk in chunks for kind in chunk.layers)
        if chunks[-1].is_last and is_moe[-1]:
            routers += run.config.mtp_num_layers or 0
        works.append(scaled(moe_costs.at_step_end(run.scenario), routers))
        works.append(replicas.traffic(run, chunks, routers))
    return total(*works)


def _of_whole_buckets(run: Run, chunks: tuple[Chunk, ...]) -> Work:
    c, works = run.args, []
    # gloo is quicker at an all-reduce than at a reduce-scatter, so it does that instead.
    reductions = 1 if c.use_distributed_optimizer and not run.device.is_cpu else 2
    each = reductions * run.grad_width
    if c.use_distributed_optimizer:  # The new weights are gathered.
        each += run.width
    for bucket in (bucket for chunk in chunks for bucket in run.buckets(chunk)):
        works.append(exchanged(run.scenario, bucket.group, bucket.size * each))
    weights = [weight for chunk in chunks for weight in run.weights(chunk)]
    for group in ("tp", "expt_tp", "embd"):
        size = sum(weight.size for weight in weights if group in weight.partial_over)
        works.append(summed(run.scenario, group, size * run.grad_width))
    return total(*works)


def by_axis(run: Run, work: Work) -> dict[str, Traffic]:
    """Add up the traffic by axis. Smaller groups count towards one of their axes. Idle axes are left out."""
    within = "tp" if run.tp > 1 else "cp"
    minor = {"tp_cp": within, "embd": "pp", "expt_tp": "tp_ep", "dp": "dp_cp"}
    minor |= dict.fromkeys(("ep", "ep_in_node", "ep_across_nodes"), "tp_ep")
    minor["tp_dp_cp"] = "dp_cp" if run.groups["dp_cp"] > 1 else within
    axes = {}
    for axis in AXES:
        groups = [group for group in (axis, *(g for g in minor if minor[g] == axis)) if group in work]
        if groups:
            axes[axis] = Traffic(sum(work[g] for g in groups), sum(work[f"{g} messages"] for g in groups))
    return axes
