"""The file in a run's `--save` folder with which `--yaml-cfg` repeats the run."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml

from megatron.core._base.drafts import replacing
from megatron.core._base.options import Option, options
from megatron.core._base.roles import OF_THE_RUN, Role
from megatron.core.dist_checkpointing._loading import load_json_state
from megatron.training._checkpoint import saved_flags, sources
from megatron.training._checkpoint.sources import Source
from megatron.training._flags import validation
from megatron.training._flags.args import FLAG_GROUPS, Args
from megatron.training._messages import only_a_warning

NAME = "resolved_settings.yaml"
_DECISIVE = OF_THE_RUN | {Role.LENGTH, Role.TOKENIZER, Role.PRECISION}
"""These are written with the value in effect. The others are written as typed, and so follow a new layout."""
_HEAD = """# The settings of a run on {ranks}. To repeat it:
#   pretrain_gpt.py --yaml-cfg THIS_FILE --save ANOTHER_FOLDER
"""


def write(args: Args, source: Source | None) -> None:
    """Record how the run begins, or how a resume changes it. A plain restart leaves the files as they are."""
    if not args.save or args.skip_train or args.rank != 0:
        return
    root, flags = Path(args.save), validation.values(args)
    path = root / NAME
    if source is None:
        flags["load"] = None
    elif not source.only_weights and sources.is_save(args, source.folder.parent):
        if path.exists() and not _is_changed(args, source):
            return
        path = path.with_stem(f"{path.stem}_from_{args.iteration}")
        flags |= _going_on_from(args, source)
    else:
        flags |= _beginning_from(args, source)
    settings = _keys_and_values(args, flags) | args._own_flags
    ranks = "1 rank" if args.world_size == 1 else f"{args.world_size} ranks"
    text = yaml.safe_dump(_escaped(settings), sort_keys=False, allow_unicode=True)
    with only_a_warning(path), replacing(path) as file:
        file.write((_HEAD.format(ranks=ranks) + text).encode())


def _is_changed(args: Args, source: Source) -> bool:
    saved = saved_flags.of(load_json_state(source.folder), source.folder)
    now, roles = validation.values(args), _DECISIVE - {Role.START, Role.TOKENIZER}
    starts_the_optimizer_anew = args.no_load_optim and not source.is_restart
    has_changes = saved_flags.differences(now, saved, roles) or saved_flags.changes_of_objective(now, saved)
    return bool(has_changes or starts_the_optimizer_anew)


def _going_on_from(args: Args, source: Source) -> dict[str, Any]:
    """Name the run's own checkpoint, in place of the flags with which the run once began."""
    return {
        "load": args.save,
        "ckpt_step": args.iteration,
        "pretrained_checkpoint": None,
        "finetune": False,
        "no_load_optim": args.no_load_optim and not source.is_restart,
    }


def _beginning_from(args: Args, source: Source) -> dict[str, Any]:
    """Name the step that was loaded, as its folder may get later ones."""
    flags: dict[str, Any] = {"ckpt_step": load_json_state(source.folder)["iteration"] or args.ckpt_step}
    if flags["ckpt_step"] is None and sources.is_save(args, source.folder.parent):
        # Imported weights have no step to name, and this run is about to save beside them.
        return flags | {"load": str(source.folder), "pretrained_checkpoint": None}
    if args.pretrained_checkpoint and sources.is_save(args, args.load):
        flags["load"] = None
    return flags


def _keys_and_values(args: Args, flags: dict[str, Any]) -> dict[str, Any]:
    if args.train_samples is not None:
        flags["train_iters"] = None
    if args.step_batch_size_schedule:
        flags["global_batch_size"] = None
    in_effect = SimpleNamespace(**flags)
    typed = args._line.given - {"metrics_file"}  # A repeat would replace this run's lines in it.
    settings = {}
    for field, declared in options(*FLAG_GROUPS):
        name = field.name
        if declared.role in _DECISIVE:
            is_read = declared.required or declared.is_read(in_effect)
            is_wanted, value = is_read or name in typed | args._set_by_script, flags[name]
        elif name in typed:
            is_wanted, value = True, getattr(args._line.values, name, flags[name])
        else:
            is_wanted, value = name in args._set_by_script, flags[name]
        is_a_default_switch = isinstance(value, bool) and value == field.default and name not in typed
        if is_wanted and value is not None and not is_a_default_switch:
            settings[declared.flags[0]] = _spelled(value, field, declared)
    return settings


def _spelled(value: Any, field: dataclasses.Field[Any], declared: Option) -> Any:
    if isinstance(value, bool):
        return value != field.default
    if declared.absolute:
        return declared.absolute(value)
    if declared.parse and isinstance(value, list | tuple):
        _, word = saved_flags.words(declared, value)
        return word
    return value


def _escaped(value: Any) -> Any:
    """Keep a dollar sign from being read as a variable."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    return value if isinstance(value, int | float) else str(value).replace("$", "$$")
