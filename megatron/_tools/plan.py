"""`megatron plan`: what a run will need, from its flags alone."""

import copy
import json
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron._convert import hugging_face
from megatron._tools import _world
from megatron.core._base.errors import ConfigError, UserError
from megatron.core._base.options import Config, tool_option
from megatron.core._parallel.nodes import Nodes
from megatron.core.dist_checkpointing._format import read_json
from megatron.core.models._families.flags import config_of
from megatron.core.models._families.tables import flags_of, text_model
from megatron.training._checkpoint import saved_flags
from megatron.training._flags import validation
from megatron.training._flags.args import Args
from megatron.training._messages import log
from megatron.training._plan import devices, report, search, settling
from megatron.training._plan.plan import Plan
from megatron.training._plan.run import Run
from megatron.training.tokenizer import build_tokenizer

_LAYOUTS_SHOWN = 10
_MOST_RANKS = 2**20
_USUAL_SEQUENCE = 4096
_SLOWEST = 1e-6


@dataclass(kw_only=True)
class PlanFlags(Config):
    """Work out the batch, parameters, memory and traffic of a run with these pretraining flags."""

    world_size: int = tool_option(None, "Ranks of the run.", required=True, min=1, max=_MOST_RANKS)
    hf_config: str | None = tool_option(
        None,
        "Take the model from a config.json, its folder or its name on the Hugging Face hub. The "
        f"defaults are then one rank, one sample and at most {_USUAL_SEQUENCE:,} tokens in it.",
    )
    device: str = tool_option(
        "h100",
        "What each rank runs on. With cpu, all ranks share this machine.",
        choices=(*devices.GPUS, "cpu"),
        parse=str.lower,
    )
    device_memory_gib: float | None = tool_option(
        None, "Memory of each rank, if not the device's usual.", above=0
    )
    ranks_per_node: int | None = tool_option(None, "Ranks that share a node's fast link, if not 8.", min=1)
    rank_imbalance: float = tool_option(
        1.0, "The busiest rank's share of the experts' work over the mean, as a run's log gives it.", min=1
    )
    measured_tflops: float | None = tool_option(
        None, "What a rank's matrix products reach, in the run's precision.", min=_SLOWEST
    )
    measured_memory_rate: float | None = tool_option(
        None, "GB/s that a rank reads and writes in a copy.", min=_SLOWEST
    )
    measured_node_rate: float | None = tool_option(
        None, "GB/s that each rank can send within its node.", min=_SLOWEST
    )
    measured_network_rate: float | None = tool_option(
        None, "GB/s that each rank can send to other nodes.", min=_SLOWEST
    )
    search: bool = tool_option(False, "Also rank the layouts that fit, and print their flags.")
    json: bool = tool_option(False, "Print one JSON object.")


def main(argv: Sequence[str]) -> None:
    args = _as_given(argv)
    unchecked = copy.deepcopy(vars(args))
    try:
        plan = Plan(_run(args, args.world_size))
    except ConfigError as error:
        if not args.search or args._line.problems or not 0 < (args.world_size or 0) <= _MOST_RANKS:
            raise
        found, texts = _search_only(Args(**unchecked), error)
    else:
        found, texts = _plan_and_search(plan)
    print(json.dumps(found, indent=2) if args.json else "\n\n".join(texts))


def read(argv: Sequence[str]) -> Plan:
    args = _as_given(argv)
    return Plan(_run(args, args.world_size))


def _plan_and_search(plan: Plan) -> tuple[dict[str, Any], list[str]]:
    run, found = plan.run, report.facts(plan)
    texts = [report.describe(plan, found)]
    if run.args.hf_config:
        words = saved_flags.model_words(validation.values(run.args))
        texts.append(f"The flags of this model:\n  {shlex.join(words)}")
    if run.args.search:
        found["layouts"] = _best_layouts(run)
        texts.append(_describe_layouts(run, found["layouts"]))
    if not plan.fits and not found.get("layouts"):
        found["changes_that_fit"] = report.changes_that_fit(plan, run.device.usable_memory)
        texts.append(report.describe_changes(run, found["changes_that_fit"]))
    return found, texts


def _search_only(args: Args, error: ConfigError) -> tuple[dict[str, Any], list[str]]:
    """Search although the given layout is impossible, as a recipe's is on another number of ranks."""
    ranks, unsplit = args.world_size, search.UNSPLIT
    set_aside = [name for name, default in unsplit.items() if getattr(args, name) != default]
    batch: list[str] = []
    if args.global_batch_size is None and not args.step_batch_size_schedule:
        args.global_batch_size = ranks * (args.micro_batch_size or 1)
        args._line.given.add("global_batch_size")
        batch = [validation.flag_of("global_batch_size"), str(args.global_batch_size)]
    vars(args).update(unsplit, micro_batch_size=1, world_size=1)
    args._line.given -= unsplit.keys()
    run = _run(args, ranks).changed(world_size=ranks)  # It raises the problems that no layout would mend.

    layouts = _best_layouts(run)
    for layout in layouts:
        layout["flags"] += batch
        layout["remove_flags"] = [
            flag for flag in map(validation.flag_of, set_aside) if flag not in layout["flags"]
        ]
    total, active = run.parameters()
    found: dict[str, Any] = {
        "world_size": ranks,
        "parameters": total,
        "active_parameters": active,
        "fits": False,
        "problems_of_the_given_layout": error.problems,
        "layouts": layouts,
    }
    return found, [f"The given layout cannot run: {error}", _describe_layouts(run, layouts)]


def _best_layouts(run: Run) -> list[dict[str, Any]]:
    best = search.layouts(run)[:_LAYOUTS_SHOWN]
    return [report.alternative(run, other, whole_layout=True) for other in best]


def _describe_layouts(run: Run, layouts: Sequence[dict[str, Any]]) -> str:
    if not layouts:
        return f"No layout fits on {run.args.world_size} ranks."
    title = "Layouts that fit, fastest first, each with its peak and estimated step:"
    return report.describe_alternatives(title, run, layouts)


def _as_given(argv: Sequence[str]) -> Args:
    args = validation.read(argv, "megatron plan", tool=PlanFlags)
    if args.hf_config:
        _take_published_model(args)
    return args


def _take_published_model(args: Args) -> None:
    """Fill in the model's flags that were not typed, and sizes for those that are otherwise required."""
    if args.use_checkpoint_args:
        raise ConfigError(["--hf-config and --use-checkpoint-args each describe the model; keep one."])
    path = Path(args.hf_config)
    if not path.is_file():
        path = hugging_face.folder_of(args.hf_config, weights=False) / hugging_face.CONFIG
    config = _of_the_language_model(read_json(path))
    try:
        flags = flags_of(config) | {"vocab_size": config.get("vocab_size")}
        with suppress(ConfigError):  # Typed flags may mend those problems, but not a field of the wrong type.
            config_of(flags)
    except UserError as error:
        raise UserError(f"Cannot plan {path}: {str(error).rstrip('.')}.") from None
    flags["seq_length"] = min(flags["max_position_embeddings"] or _USUAL_SEQUENCE, _USUAL_SEQUENCE)
    flags |= {"micro_batch_size": 1, "world_size": 1}
    vars(args).update({name: value for name, value in flags.items() if name not in args._line.given})


def _of_the_language_model(config: dict[str, Any]) -> dict[str, Any]:
    """Give the `text_config` of a model that also sees or hears, even if `text_model` does not know it."""
    if not isinstance(inner := config.get("text_config"), dict):
        return config
    log.warning("Only the language model, under text_config, is planned.")
    if (published := text_model(config)) is not config:
        return published
    return {name: config[name] for name in ("vocab_size", "tie_word_embeddings") if name in config} | inner


def _run(args: Args, ranks: int) -> Run:
    args = _world.checked(args, PlanFlags)
    device = _device(args, ranks)
    args._nodes = Nodes.of_size(args.world_size, device.node_size)
    args._notes += settling.choose_dispatcher(args)
    return Run(args, _vocab_size(args), device, imbalance=args.rank_imbalance)


def _device(args: Args, ranks: int) -> devices.Device:
    device = devices.cpu(ranks) if args.device == "cpu" else devices.GPUS[args.device]
    if args.device_memory_gib:
        device = replace(device, memory=int(args.device_memory_gib * devices.GIB))
    if args.ranks_per_node:
        device = replace(device, node_size=args.ranks_per_node)
    return device.reaching(
        flops=1e12 * (args.measured_tflops or 0),
        memory=1e9 * (args.measured_memory_rate or 0),
        node=1e9 * (args.measured_node_rate or 0),
        network=1e9 * (args.measured_network_rate or 0),
    )


def _vocab_size(args: Args) -> int:
    try:
        return args.vocab_size or args.padded_vocab_size or build_tokenizer(args).vocab_size
    except (UserError, OSError) as error:
        problem = (
            f"The plan needs the vocabulary's size; give --vocab-size. The tokenizer cannot say: {error}"
        )
        raise ConfigError([problem]) from None
