"""What the user typed wins. What they did not type comes from the checkpoint, and is printed."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from megatron.core._base.options import Option, options
from megatron.core._base.roles import Role
from megatron.core.dist_checkpointing._loading import load_json_state
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer._features import as_list
from megatron.core.transformer._moe_features import balanced_choice
from megatron.core.transformer._settings.moe_rules import AUX_LOSS_NAMES
from megatron.training._checkpoint import saved_flags, sources
from megatron.training._checkpoint.saved_flags import DEFAULTS, Flags
from megatron.training._checkpoint.sources import Source
from megatron.training._flags import validation
from megatron.training._flags.args import FLAG_GROUPS, Args
from megatron.training._flags.run import ScheduleFlags
from megatron.training._flags.tokenizer import NEEDED_FLAGS

_USUAL_BALANCING = 0.01
_OF_THE_CONFIG = {field.name for field, _ in options(GPTConfig)}
_OF_THE_SCHEDULE = {field.name for field, _ in options(ScheduleFlags)}
"""The scheduler compares these itself."""
_KIND, _WEIGHT = "moe_router_load_balancing_type", "moe_aux_loss_coeff"


def complete(args: Args) -> None:
    """Fill in the flags that were not typed, before they are checked. What was done goes to `args._notes`."""
    source = sources.peek(args)
    taken = adopt(args, source) if source else {}
    _balance_by_default(args, typed(args) | taken.keys())


def typed(args: Args) -> set[str]:
    """List the flags that the command line or a script has set."""
    changed = {name for name, default in DEFAULTS.items() if getattr(args, name) != default}
    return args._line.given | args._set_by_script | changed


def adopt(args: Args, source: Source) -> dict[str, Any]:
    """Take, and return, the flags that `source` settles."""
    state = load_json_state(source.folder)
    saved, given = saved_flags.of(state, source.folder), typed(args)
    if args._only_loads and args.use_checkpoint_args:
        given -= {"bias_gelu_fusion"}  # Harnesses switch it off with the other fusions, but it changes GELU.
    # A restart is the same command, so a flag that it has dropped makes it another.
    dropped = _typed_then(args, state, saved) if source.is_restart else set()
    taken = {}
    for field, declared in options(*FLAG_GROUPS):
        name, is_switch = field.name, isinstance(field.default, bool)
        if name in given or declared.names_code or declared.per_machine:
            continue
        if args.use_checkpoint_args and saved_flags.describes_the_model(declared):
            if not (args.moe_use_upcycling and _comes_with_experts(name, declared, saved)):
                taken[name] = saved[name]
        elif not is_switch and name not in dropped and _carries_on(name, declared, saved, args, source):
            taken[name] = saved[name]
    for name in _contradictions(args, given, saved):
        taken.pop(name, None)
    vars(args).update(taken)
    if args.use_checkpoint_args:
        _make_room_for_the_sequence(args, given)
        _adopt_the_tokenizer(args, given, state, source.folder)
    if words := list(_words(taken, saved)):
        args._notes.append(f"From {source.folder}: {shlex.join(words)}")
    return taken


def _adopt_the_tokenizer(args: Args, given: set[str], state: Mapping[str, Any], folder: Path) -> None:
    """Take the checkpoint's tokenizer, unless the flags name another.

    A type without its files names no tokenizer. Scripts give one as their default.
    """
    kind = saved_flags.of(state, folder)["tokenizer_type"]
    files = (given & saved_flags.TOKENIZER.keys()) - {"tokenizer_type"}
    has_another_type = "tokenizer_type" in given and args.tokenizer_type != kind
    if not files <= set(NEEDED_FLAGS.get(kind, ())) or (files and has_another_type):
        return
    if has_another_type:
        args._notes.append(
            f"--tokenizer-type {args.tokenizer_type} has no files, so the checkpoint's {kind} is used."
        )
    theirs = saved_flags.tokenizer_flags(state, folder)
    vars(args).update({name: value for name, value in theirs.items() if name not in files})


def _typed_then(args: Args, state: Mapping[str, Any], saved: Flags) -> set[str]:
    if "typed" in state:
        return set(state["typed"])
    return set() if args.use_checkpoint_args else {name for name in DEFAULTS if saved[name] != DEFAULTS[name]}


def _carries_on(name: str, declared: Option, saved: Flags, args: Args, source: Source) -> bool:
    """Say whether a flag stays as it was even without --use-checkpoint-args. No switch can be typed off."""
    if not declared.is_read(SimpleNamespace(**saved)):
        return False
    if name == _KIND:
        return not balanced_choice(SimpleNamespace(**saved))
    if name in _OF_THE_CONFIG:
        return declared.role is Role.OBJECTIVE
    if source.only_weights or name in _OF_THE_SCHEDULE:
        return False
    keeps_the_optimizer = source.is_restart or not args.no_load_optim
    return declared.role is Role.DATA_ORDER or (declared.role is Role.OBJECTIVE and keeps_the_optimizer)


def _comes_with_experts(name: str, declared: Option, dense: Flags) -> bool:
    if dense["num_moe_experts"]:  # It has been upcycled, and this is a restart.
        return False
    if name == "num_moe_experts":
        return True
    without, with_experts = (SimpleNamespace(**{**dense, "num_moe_experts": count}) for count in (None, 2))
    if declared.is_read(without):
        return False
    return declared.inherited or declared.is_read(with_experts)


def _contradictions(args: Args, given: set[str], saved: Flags) -> Iterator[str]:
    """Name the saved flags that make no sense beside the typed ones."""
    batch = {"global_batch_size", "rampup_batch_size", "step_batch_size_schedule"}
    if given & batch or args._only_loads:
        yield from batch
    if args._only_loads:  # With a capacity, a token's result would depend on the rest of its batch.
        yield from saved_flags.DROPLESS
        yield "moe_token_drop_policy"
    if saved["step_batch_size_schedule"]:
        yield "global_batch_size"  # It was derived.
    if args.train_data_path or args.valid_data_path or args.test_data_path or args.mock_data:
        yield "split"
    if _KIND in given and as_list(args.moe_router_load_balancing_type) != as_list(saved[_KIND]):
        yield _WEIGHT
    if _WEIGHT in given and len(as_list(args.moe_aux_loss_coeff)) != len(as_list(saved[_KIND])):
        yield _KIND
    if _WEIGHT in given and any(as_list(args.moe_aux_loss_coeff)) and saved[_KIND] == "none":
        yield _KIND
    if not saved["num_moe_experts"] or balanced_choice(SimpleNamespace(**saved)):
        yield _WEIGHT


def _make_room_for_the_sequence(args: Args, given: set[str]) -> None:
    """Fit the sequence and the positions to each other. Only learned positions have a longest sequence."""
    is_free = args.position_embedding_type != "learned_absolute" and "max_position_embeddings" not in given
    if is_free:
        args.max_position_embeddings = max(args.max_position_embeddings, args.seq_length)
    if "seq_length" not in given:
        args.seq_length = min(args.seq_length, args.max_position_embeddings)


def _words(taken: Flags, saved: Flags) -> Iterator[str]:
    for field, declared in options(*FLAG_GROUPS):
        value = taken.get(field.name, field.default)
        is_news = value != field.default or (field.name == _WEIGHT and _WEIGHT in taken)
        if is_news and (declared.required or declared.is_read(SimpleNamespace(**saved))):
            yield from saved_flags.words(declared, value)


def _balance_by_default(args: Args, settled: set[str]) -> None:
    """Give the balancing loss a weight if nothing else has.

    Without any balancing, half of a new model's experts starve.
    """
    kinds = as_list(args.moe_router_load_balancing_type)
    has_another_way = (
        args.moe_router_enable_expert_bias or args.moe_router_force_load_balancing or args.moe_router_class
    )
    if not args.num_moe_experts or _WEIGHT in settled or not set(kinds) <= AUX_LOSS_NAMES.keys():
        return
    if _KIND in args._line.given or not has_another_way:
        args.moe_aux_loss_coeff = [_USUAL_BALANCING] * len(kinds)
        flag = validation.flag_of(_WEIGHT)
        args._notes.append(
            f"{flag} is {_USUAL_BALANCING}, so that no expert starves. Give 0 to turn that off."
        )
