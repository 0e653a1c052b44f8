"""`megatron experts`: what a checkpoint's routers have learned, in one process."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass

from megatron._report import study, text
from megatron._report.study import Checkpoint, Study
from megatron._tools import _trained
from megatron._tools._trained import Trained
from megatron._tools.experts import choices, measures, output, samples, summary
from megatron.core._base.errors import UserError
from megatron.core._base.options import Config, tool_option
from megatron.training._flags.command_line import parse

_DESCRIPTION = "Show what a checkpoint's routers have learned. `megatron report` then draws it."


@dataclass
class ExpertsConfig(Config):
    """What is read, compared and written."""

    data_path: list[str] | None = tool_option(
        None, "Prefixes of .bin/.idx pairs, each perhaps after a weight.", required=True
    )
    max_tokens: int = tool_option(
        2**18, "Tokens to read, shared among the data sets and spread evenly over each.", min=1, max=2**26
    )
    seq_length: int | None = tool_option(None, "Tokens in each sample. Default: as in training.", min=1)
    micro_batch_size: int | None = tool_option(
        None, "Samples in each pass. Default: as in training for code of your own, else 4,096 tokens.", min=1
    )
    compare: str | None = tool_option(None, "Measure the agreement with this checkpoint, given as --load is.")
    compare_step: int | None = tool_option(
        None, "The same with this iteration, of --compare or else of --load.", min=0
    )
    output: str | None = tool_option(None, f"Write the JSON here, besides {study.NAME} in the run's folder.")


def main(argv: Sequence[str]) -> None:
    flags = parse(argv, [_trained.TrainedConfig, ExpertsConfig], "megatron experts", _DESCRIPTION)
    first, second = _checkpoints(flags)
    length = flags.seq_length or first.saved["seq_length"]
    for trained in filter(None, (first, second)):
        if length > (positions := trained.config.max_position_embeddings):
            raise UserError(
                f"Samples of {length:,} tokens exceed the {positions:,} positions of {trained.folder}; "
                f"give --seq-length {positions} or less."
            )
    with output.destinations(flags.output, flags.load, first.folder) as write:
        data = samples.read(flags.data_path, flags.max_tokens, length, first.tokenizer.vocab_size)
        ours = choices.of(first, data, flags.micro_batch_size)
        theirs = choices.of(second, data, flags.micro_batch_size) if second else {}
        experts = first.config.num_moe_experts or 0
        found = Study(
            checkpoint=_described(first),
            compared_with=_described(second) if second else None,
            num_experts=experts,
            top_k=first.config.moe_router_topk,
            seq_length=max(len(sample.ids) for sample in data.samples),
            data_sets=data.sets,
            layers=measures.of_layers(ours, theirs, data, first),
        )
        written = write(found)  # First, as the reader of a pipe may leave early.
    text.show([*summary.lines(found), *written])


def _checkpoints(flags: Namespace) -> tuple[Trained, Trained | None]:
    compares = flags.compare is not None or flags.compare_step is not None
    first = _with_experts(_trained.find(flags, one_of_several=compares))
    if not compares:
        return first, None
    other = vars(flags) | {"load": flags.compare or flags.load, "ckpt_step": flags.compare_step}
    second = _with_experts(_trained.find(Namespace(**other), "--compare", one_of_several=True))
    ours, theirs = _traits(first), _traits(second)
    differing = [f"{name} ({ours[name]} and {theirs[name]})" for name in ours if ours[name] != theirs[name]]
    if differing:
        raise UserError(
            f"{first.folder} and {second.folder} cannot be compared: they differ in {', '.join(differing)}. "
            "Study each by itself, and give both to `megatron report`."
        )
    return first, second


def _with_experts(trained: Trained) -> Trained:
    if not trained.config.num_moe_experts:
        raise UserError(
            f"The model in {trained.folder} is dense: it has no experts and no routers. Give one that was "
            "trained with --num-experts."
        )
    return trained


def _traits(trained: Trained) -> dict[str, object]:
    """List what must be the same for two models' choices to mean the same."""
    config, checksum = trained.config, trained.tokenizer.checksum()
    dense_layers = [number for number, is_moe in enumerate(config.moe_layer_pattern) if not is_moe]
    vocabulary = f"{config.vocab_size:,} tokens" + (f" with checksum {checksum[:8]}" if checksum else "")
    return {
        "--num-experts": config.num_moe_experts,
        "--num-layers": config.num_layers,
        "the layers that are dense": dense_layers,
        "the vocabulary": vocabulary,
    }


def _described(trained: Trained) -> Checkpoint:
    return Checkpoint(str(trained.folder), trained.iteration, study.checksum_of(trained.folder))
