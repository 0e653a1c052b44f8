"""A plan as data, and in words."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from megatron.core._base.options import options
from megatron.core._base.roles import OF_THE_SPLIT
from megatron.core.pipeline_parallel import _choice
from megatron.core.transformer._moe_features import spare_slots
from megatron.core.transformer._settings import context_exchange
from megatron.training._flags import description, no_effect, sharded_weights, validation
from megatron.training._flags.args import FLAG_GROUPS
from megatron.training._plan import clock, own_code, replicas, search, traffic, weights
from megatron.training._plan.devices import GIB, USABLE
from megatron.training._plan.plan import Plan, Step
from megatron.training._plan.run import Run

_SHARES = {
    "weights": "weight_bytes",
    "gradients": "gradient_bytes",
    "optimizer state": "optimizer_bytes",
    "activations": "activation_bytes",
}


def facts(plan: Plan) -> dict[str, Any]:
    """Collect what `--json` prints. Bytes are those of one rank."""
    run, c = plan.run, plan.run.args
    total, active = run.parameters()
    best = search.largest_micro_batch(plan)
    stages = list(_stages(plan))
    worst = max(stage["worst_case_peak_memory_bytes"] for stage in stages)
    sent = [stage["bytes_per_step"] for stage in stages]
    return {
        "world_size": c.world_size,
        "device": run.device.name,
        "parameters": total,
        "active_parameters": active,
        "data_parallel_size": run.dp,
        "num_microbatches": run.microbatches,
        "virtual_pipeline_size": c.virtual_pipeline_model_parallel_size,
        "ffn_hidden_size": c.ffn_hidden_size,
        "moe_ffn_hidden_size": c.moe_ffn_hidden_size if c.num_moe_experts else None,
        "kv_channels": c.kv_channels,
        "num_query_groups": c.num_query_groups,
        "sequence_parallel": c.sequence_parallel,
        "grads_in_fp32": run.grad_width == 4,
        "micro_batch_size": c.micro_batch_size,
        "global_batch_size": c.global_batch_size,
        "padded_vocab_size": run.config.embedding_rows,
        "peak_memory_bytes": plan.peak,
        "worst_case_peak_memory_bytes": worst,
        "usable_memory_bytes": run.device.usable_memory,
        "fits": plan.fits,
        "fits_worst_case": worst <= run.device.usable_memory,
        "recommended_micro_batch_size": best and best.run.args.micro_batch_size,
        "bytes_per_step": {
            a: max(s.get(a, 0) for s in sent) for a in traffic.AXES.values() if any(a in s for s in sent)
        },
        "bytes_between_nodes": max(stage["bytes_between_nodes"] for stage in stages),
        "overlaps_passes": plan.schedule.paired,
        "pipeline_bubble": plan.bubble,
        "estimated_step_seconds": plan.seconds,
        "estimated_seconds_by_use": plan.step._asdict(),
        "stages": stages,
        "unknown_parts": plan.unknown_parts,
        "notes": list(_notes(plan)),
    }


def _stages(plan: Plan) -> Iterator[dict[str, Any]]:
    run = plan.run
    for rank, (stage, worst) in enumerate(zip(plan.stages(), plan.stages(worst=True), strict=True)):
        work = plan.sent(rank)
        sent = traffic.by_axis(run, work)
        yield {
            "layers": sum(len(chunk.layers) for chunk in run.stages[rank]),
            "weight_bytes": stage.state.weights,
            "gradient_bytes": stage.state.gradients,
            "optimizer_bytes": stage.state.optimizer,
            "activation_bytes": stage.activations,
            "peak_memory_bytes": stage.peak,
            "worst_case_peak_memory_bytes": max(stage.peak, worst.peak),
            "bytes_per_step": {traffic.AXES[axis]: round(load.bytes) for axis, load in sent.items()},
            "bytes_between_nodes": round(clock.between_nodes(run, work)),
        }


def _notes(plan: Plan) -> Iterator[str]:
    c = plan.run.args
    if plan.unknown_parts:
        yield (
            f"the cost of {', '.join(plan.unknown_parts)} is unknown: its weights are counted, but not its "
            "activations, traffic or time"
        )
    yield from c._notes
    yield from _defaults_across_nodes(plan)
    yield from _choice.notes(c, plan.run.microbatches)
    yield from sharded_weights.remarks(c)
    yield from context_exchange.notes(plan.run.config)
    if spare_slots(plan.run.config):
        if (routed := plan.run.routed_imbalance) == 1:
            yield "replicas gain nothing under even routing; give --rank-imbalance from a run's log"
        else:
            levelled = replicas.imbalance(plan.run)
            yield f"replicas take the busiest rank from {routed:.3g} to {levelled:.3g} times the mean"
    if c.skip_train:
        yield "this is the plan for training; with --skip-train, little but the weights is needed"
    if c.fp8:
        here = "" if torch.cuda.is_available() else "this machine cannot train with --fp8-format, but "
        yield (
            f"{here}memory is counted for FP8 as Transformer Engine keeps it: each product's input and "
            "weight in FP8, until its backward pass. The time estimate is that of 16 bits"
        )
    without_effect = validation.without_effect(c)
    if ignored := [*without_effect.get(no_effect.MEMORY, ()), *without_effect.get(no_effect.FP8, ())]:
        yield f"no effect in this trainer, so no saving is counted: {' '.join(ignored)}"
    if c.num_moe_experts and c.moe_kernel not in ("auto", "cpp", "grouped_mm"):
        yield f"--moe-kernel {c.moe_kernel} is counted as grouped_mm, whether or not this machine runs it"


def _defaults_across_nodes(plan: Plan) -> Iterator[str]:
    spans = f"the experts span {plan.run.expert_nodes} nodes"
    if plan.overlaps_by_default:
        yield f"{spans}: passes overlap (--no-overlap-moe-expert-parallel-comm turns that off)"
    elif plan.could_overlap_by_default:
        reason = own_code.against_pairs(plan.run.args) or "overlapped passes would not fit"
        yield f"{spans}, but {reason}, so the trainer leaves overlap off"


def alternative(given: Run, plan: Plan, whole_layout: bool = False) -> dict[str, Any]:
    always = tuple(
        field.name
        for field, declared in options(*FLAG_GROUPS)
        if whole_layout and declared.role in OF_THE_SPLIT and declared.is_read(given.args)
        if field.name != "data_parallel_sharding_strategy"
    )
    add, drop = search.flags(given, plan.run, always)
    return {
        "world_size": plan.run.args.world_size,
        "flags": add,
        "remove_flags": drop,
        "peak_memory_bytes": plan.peak,
        "estimated_step_seconds": plan.seconds,
    }


def changes_that_fit(plan: Plan, budget: float) -> list[dict[str, Any]]:
    found = search.remedies(plan, budget)
    if not found and (larger := search.on_more_ranks(plan.run)):
        found = [larger]
    return [alternative(plan.run, other) for other in found]


def size(count: float) -> str:
    units = (2**40, "TiB"), (GIB, "GiB"), (2**20, "MiB")
    unit, name = next((pair for pair in units if count >= pair[0]), (2**10, "KiB"))
    return f"{count / unit:,.1f} {name}"


def describe(plan: Plan, found: dict[str, Any]) -> str:
    run, c = plan.run, plan.run.args
    counts = f"{found['parameters']:,} total, {found['active_parameters']:,} active for each token"
    if c.mtp_num_layers:
        further = weights.count(run.inventory.of_further_tokens)
        counts += f"; multi-token prediction has {further:,} of the total"
    sent = ", ".join(f"{axis} {size(count)}" for axis, count in found["bytes_per_step"].items())
    sent = f"{sent} in a step, by the busiest rank of each" if sent else "nothing"
    if found["bytes_between_nodes"]:
        sent += f"; {size(found['bytes_between_nodes'])} of it leaves the node"
    tokens = c.global_batch_size * c.seq_length
    head = [
        ("model", description.of_model(run.config)),
        ("parameters", counts),
        ("layout", description.of_layout(c)),
        ("batch", description.of_batch(c)),
    ]
    tail = [
        ("sent", sent),
        ("bubble", f"{plan.bubble:.1%} of a step" if run.pp > 1 else "none, as there is no pipeline"),
        ("time", f"an estimate: {plan.seconds:.3g} s a step, {tokens / plan.seconds:,.0f} tokens/s"),
        ("of which", _uses(plan.step)),
        *(("note", note) for note in found["notes"]),
        ("verdict", _verdict(plan, found)),
    ]
    table = _table(found["stages"], run.has_experts)
    return "\n".join([description.rows(head), *table, description.rows(tail)])


def _uses(step: Step) -> str:
    parts = {"computing": step.computing, "exposed transfer": step.exposed_transfer}
    parts |= {"bubble": step.bubble, "update": step.update}
    text = ", ".join(f"{use} {seconds:.3g} s" for use, seconds in parts.items() if seconds)
    return f"{text}; {step.hidden_transfer:.3g} s of transfer is hidden" if step.hidden_transfer else text


def _table(stages: Sequence[dict[str, Any]], follows_routing: bool) -> Iterator[str]:
    columns = {name.split()[0]: key for name, key in _SHARES.items()} | {"peak": "peak_memory_bytes"}
    if follows_routing:
        columns["worst-case routing"] = "worst_case_peak_memory_bytes"
    rows = [["stage", "layers", *columns]]
    rows += [
        [str(n), str(s["layers"]), *(size(s[key]) for key in columns.values())] for n, s in enumerate(stages)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        title = "memory:" if row is rows[0] else ""
        yield title.ljust(12) + "  ".join(map(str.rjust, row, widths))


def _verdict(plan: Plan, found: dict[str, Any]) -> str:
    device, best = plan.run.device, found["recommended_micro_batch_size"]
    rank, stage = max(enumerate(found["stages"]), key=lambda pair: pair[1]["peak_memory_bytes"])
    text = f"{'fits' if plan.fits else 'does not fit'} on {device.name}: {size(plan.peak)}"
    if plan.run.pp > 1:
        text += f" on stage {rank}"
    text += f", of {size(device.usable_memory)} usable ({USABLE:.0%} of {size(device.memory)})."
    if not plan.fits:
        largest = max(_SHARES, key=lambda name: stage[_SHARES[name]])
        text += f" The largest share is {largest}, {size(stage[_SHARES[largest]])}."
    elif not found["fits_worst_case"]:
        text += " It can run out if the routers favour one rank; --moe-expert-capacity-factor bounds that."
    if best is None:
        return f"{text} No micro-batch size fits."
    return f"{text} The largest that fits and divides the global batch is --micro-batch-size {best}."


def describe_alternatives(title: str, given: Run, found: Sequence[dict[str, Any]]) -> str:
    lines = [title]
    for other in found:
        words = shlex.join(other["flags"])
        if other["remove_flags"]:
            words += f"  (and remove {' '.join(other['remove_flags'])})"
        if other["world_size"] != given.args.world_size:
            words = f"{other['world_size']} ranks with {words}"
        seconds = f"~{other['estimated_step_seconds']:.3g} s"
        lines.append(f"  {size(other['peak_memory_bytes']):>9}  {seconds:>9}  {words}")
    return "\n".join(lines)


def describe_changes(given: Run, found: Sequence[dict[str, Any]]) -> str:
    if not found:
        return "No other layout, recomputation or micro-batch size fits: use a smaller model, or more memory."
    title = "Changes that would fit, each with its peak and estimated step:"
    return describe_alternatives(title, given, found)
