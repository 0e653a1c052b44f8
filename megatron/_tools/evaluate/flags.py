"""The flags of `megatron evaluate`: its own, and those of the trainer, completed from the checkpoint."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron._tools import _trained
from megatron.core._base.errors import ConfigError, UserError
from megatron.core._base.options import Config, options, tool_option
from megatron.core._base.roles import Role
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import get_blend_from_list
from megatron.core.dist_checkpointing._loading import load_json_state
from megatron.core.dist_checkpointing._ranks import alone
from megatron.core.transformer._features import has_capacity
from megatron.training import initialize
from megatron.training._checkpoint import inheritance, saved_flags
from megatron.training._checkpoint.own_parts import OwnParts
from megatron.training._checkpoint.sources import Source
from megatron.training._data.gpt_datasets import DataFiles
from megatron.training._flags import command_line, settings_file, validation
from megatron.training._flags.args import FLAG_GROUPS, Args

_PROGRAM = "megatron evaluate"
_OF_DOCUMENTS = ("reset_position_ids", "reset_attention_mask", "dataloader_inter_document_masking")
"""What the model sees of earlier documents stays as it was trained."""
_OF_TRAINING = {Role.OBJECTIVE, Role.DATA_ORDER, Role.LENGTH, Role.START, Role.OPERATION}
_READ_HERE_TOO = {
    *_OF_DOCUMENTS,
    *("eod_mask_loss", "sft", "data_args_path", "data_cache_path", "global_batch_size", "seed"),
    *("use_checkpoint_args", "full_validation", "multiple_validation_sets", "skip_train"),
    *("trust_remote_code", "distributed_timeout_minutes", "deterministic_mode"),
}
_PATHS = {"data_path", "data_args_path"}
_OF_THE_DATA = {*_PATHS, "data_cache_path", "split", "sft"}
_OF_CODE = {"moe_router_class", "spec", "trust_remote_code"}


def _check_output(c: "EvaluateConfig") -> Iterator[str]:
    if c.output and initialize.obstacle(c.output, Path.is_file):
        yield f"--output {c.output} is no file that can be written; choose another."


def _check_tasks(c: "EvaluateConfig") -> Iterator[str]:
    given = {
        "--include-path": c.include_path is not None,
        "--num-fewshot": c.num_fewshot is not None,
        "--limit": c.limit is not None,
    }
    for flag in (flag for flag, is_given in given.items() if is_given and not c.tasks):
        yield f"{flag} is for benchmarks; give --tasks, or drop it."
    if c.limit and c.limit > 1 and c.limit % 1:
        yield f"--limit {c.limit} is neither a share below 1 nor a whole number."


@dataclass
class EvaluateConfig(Config):
    """Measure a checkpoint's loss on whole data sets, or run lm-evaluation-harness on it.

    Start several ranks with torchrun. The trainer's flags for parallelism, precision and kernels apply too.
    """

    load: str | None = tool_option(None, "A run's --save folder, or one iter_* folder in it.", required=True)
    ckpt_step: int | None = tool_option(None, "Load this iteration instead of the latest.", min=0)
    data_path: list[str] | None = tool_option(None, "Prefixes of .bin/.idx pairs. Each gets its own loss.")
    split: str | None = tool_option(None, "Read only the validation share of each, as a run with it does.")
    seq_length: int | None = tool_option(
        None, "Tokens that the model sees at once. Default: as trained.", min=1
    )
    micro_batch_size: int | None = tool_option(None, "Samples in a forward pass. Default: as trained.", min=1)
    output: str | None = tool_option(None, "Write the results to this file, as JSON.")
    tasks: list[str] | None = tool_option(None, "The harness's tasks: names, YAML files or folders of them.")
    include_path: list[str] | None = tool_option(
        None, "Folders with more tasks to find by name.", flags=("--include-path", "--include_path")
    )
    num_fewshot: int | None = tool_option(
        None,
        "Examples before each question. Default: the task's.",
        min=0,
        flags=("--num-fewshot", "--num_fewshot"),
    )
    limit: float | None = tool_option(None, "Questions of each task: a number, or a share below 1.", above=0)
    moe_router_class: str | None = tool_option(None, "As in training, if the model has a router of your own.")
    spec: list[str] | None = tool_option(None, "As in training, if the model has layers of your own.")

    _rules = (_check_output, _check_tasks)


def read(argv: Sequence[str]) -> tuple[Args, EvaluateConfig]:
    """Give the settings of a run that only validates, and the tool's own. `args.load` is one checkpoint."""
    if "--help" in argv or "-h" in argv:
        command_line.read(argv, [EvaluateConfig], _PROGRAM, EvaluateConfig.__doc__ or "")
    filed = settings_file.read(argv)
    _pass_over_training(filed, argv)
    args = validation.read(argv, _PROGRAM, tool=EvaluateConfig, filed=filed)
    args.rank = int(os.environ.get("RANK", 0))
    if problems := [*args._line.problems, *_flags_for_training(args)]:
        raise ConfigError(problems)
    tool = command_line.build(EvaluateConfig, args)
    _complete(args)
    args.skip_train = args.full_validation = args.multiple_validation_sets = True
    args.split = args.split or "0,1,0"
    has_data = args.data_path or args.data_args_path
    validation.validate(args, validation.BuiltInModel, *([DataFiles] if has_data else []))
    return initialize.checked(args), tool


def asks_for_a_capacity(args: Args) -> bool:
    return "moe_expert_capacity_factor" in args._line.given and has_capacity(args)


def _only_for_training() -> set[str]:
    accepted = _READ_HERE_TOO | {field.name for field, _ in options(EvaluateConfig)}
    return {field.name for field, o in options(*FLAG_GROUPS) if o.role in _OF_TRAINING} - accepted


def _flags_for_training(args: Args) -> Iterator[str]:
    for flag in map(validation.flag_of, sorted(args._line.given & _only_for_training())):
        yield f"{flag} is for training; drop it. {_PROGRAM} reads all of each --data-path."


def _pass_over_training(filed: settings_file.Settings, argv: Sequence[str]) -> None:
    """Keep only the data and code of a run's file. Its --load names where the run began, not its result."""
    name_of = {flag: field.name for field, declared in options(*FLAG_GROUPS) for flag in declared.flags}
    known = {name_of[flag]: entry for flag, entry in filed.entries.items() if flag in name_of}
    of_runs = {known[name].path for name in known.keys() & _only_for_training()}
    named_elsewhere = {name_of.get(word.partition("=")[0]) for word in argv}
    named_elsewhere |= {name for name, entry in known.items() if entry.path not in of_runs}
    has_other_data = bool(named_elsewhere & _PATHS)  # The run's --split is not meant for that.
    kept, what = (_OF_CODE, "code") if has_other_data else (_OF_CODE | _OF_THE_DATA, "data and code")
    for flag, entry in list(filed.entries.items()):
        if entry.path in of_runs and flag in name_of and name_of[flag] not in kept:
            del filed.entries[flag]
    for path in sorted(of_runs):
        filed.notes.append(f"{path} describes a training run, so it gives only its {what}.")


def _has_only_conversations(args: Args) -> bool:
    prefixes, _ = get_blend_from_list(args.data_path) or ([], None)
    return bool(prefixes) and not any(map(IndexedDataset.exists, prefixes))


@alone()
def _complete(args: Args) -> None:
    """Take from the checkpoint what was not typed. Its tensors are verified once the ranks have met."""
    assert args.load
    folder = _trained.locate(args.load, args.ckpt_step, only_flags=True)
    state = load_json_state(folder)
    saved = saved_flags.of(state, folder)
    for field, declared in options(*FLAG_GROUPS):
        if declared.names_code and saved[field.name] and not getattr(args, field.name):
            flag = " ".join(saved_flags.words(declared, saved[field.name]))
            raise UserError(
                f"The model in {folder} was trained with {flag}. "
                "Give that flag if you trust its code; a checkpoint never causes an import."
            )
    of_a_script = (OwnParts.in_checkpoint(state) or OwnParts()).settings
    taken = {"micro_batch_size": saved["micro_batch_size"] or 1}
    if saved["sft"] and "sft" not in args._line.given and _has_only_conversations(args):
        taken["sft"] = True
        args._notes.append("As in training: --sft")
    is_chat = args.sft or saved["sft"]  # It has rules of its own for documents.
    if kept_apart := [name for name in _OF_DOCUMENTS if saved[name] and not is_chat]:
        taken |= dict.fromkeys(kept_apart, True)
        args._notes.append(f"As in training: {' '.join(map(validation.flag_of, kept_apart))}")
    for field, declared in options(*FLAG_GROUPS):
        if field.name in of_a_script and not declared.names_code:
            taken[field.name] = of_a_script[field.name]
    for name in taken.keys() - args._line.given:
        setattr(args, name, taken[name])
        args._set_by_script.add(name)
    args.use_checkpoint_args = True
    inheritance.adopt(args, Source(folder, only_weights=True))
    args.load, args.ckpt_step = str(folder), None
