"""`megatron plan`: what a run will need, from its flags alone."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from megatron._tools import _world
from megatron.core._base.errors import ConfigError, UserError
from megatron.core._base.options import Config, tool_option
from megatron.training._flags.args import Args
from megatron.training._plan import devices, report, search
from megatron.training._plan.plan import Plan
from megatron.training._plan.run import Run
from megatron.training.tokenizer import build_tokenizer

_LAYOUTS_SHOWN = 10


@dataclass(kw_only=True)
class PlanFlags(Config):
    """Work out the batch, parameters, memory and traffic of a run with these pretraining flags."""

    world_size: int = tool_option(None, "Ranks of the run.", required=True, min=1, max=2**20)
    device: str = tool_option(
        "h100",
        "What each rank runs on. With cpu, all ranks share this machine.",
        choices=(*devices.GPUS, "cpu"),
        parse=str.lower,
    )
    device_memory_gib: float | None = tool_option(
        None, "Memory of each rank, if not the device's usual.", above=0
    )
    search: bool = tool_option(False, "Also rank the layouts that fit, and print their flags.")
    json: bool = tool_option(False, "Print one JSON object.")


def main(argv: Sequence[str]) -> None:
    plan = read(argv)
    run, found = plan.run, report.facts(plan)
    texts = [report.describe(plan, found)]
    if run.args.search:
        best = search.layouts(run)[:_LAYOUTS_SHOWN]
        found["layouts"] = [report.alternative(run, other, whole_layout=True) for other in best]
        title = "Layouts that fit, fastest first, each with its peak and estimated step:"
        none = f"No layout fits on {run.args.world_size} ranks."
        texts.append(report.describe_alternatives(title, run, found["layouts"]) if best else none)
    if not plan.fits and not found.get("layouts"):
        found["changes_that_fit"] = report.changes_that_fit(plan, run.device.usable_memory)
        texts.append(report.describe_changes(run, found["changes_that_fit"]))
    print(json.dumps(found, indent=2) if run.args.json else "\n\n".join(texts))


def read(argv: Sequence[str]) -> Plan:
    args = _world.read(argv, "megatron plan", PlanFlags)
    device = devices.cpu(args.world_size) if args.device == "cpu" else devices.GPUS[args.device]
    if args.device_memory_gib:
        device = replace(device, memory=int(args.device_memory_gib * devices.GIB))
    return Plan(Run(args, _vocab_size(args), device))


def _vocab_size(args: Args) -> int:
    try:
        return args.vocab_size or args.padded_vocab_size or build_tokenizer(args).vocab_size
    except (UserError, OSError) as error:
        problem = (
            f"The plan needs the vocabulary's size; give --vocab-size. The tokenizer cannot say: {error}"
        )
        raise ConfigError([problem]) from None
