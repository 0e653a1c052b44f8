"""The flags that a checkpoint records, and how they compare with a run's. Their roles decide."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core._base.options import Option, defaults, differing, options
from megatron.core._base.roles import OF_THE_MODEL, OF_THE_RUN, Role
from megatron.core.dist_checkpointing._loading import load_json_state
from megatron.core.models.gpt._config import GPTConfig, has_own_code
from megatron.core.transformer._features import as_list
from megatron.training._checkpoint.own_parts import OwnParts
from megatron.training._flags import validation
from megatron.training._flags.args import FLAG_GROUPS, Args

Flags = Mapping[str, Any]
DEFAULTS: Flags = defaults(list(Role), *FLAG_GROUPS)
DROPLESS: Flags = {"moe_expert_capacity_factor": None, "moe_pad_expert_input_to_capacity": False}
"""The flags that take the experts' capacity away."""
TOKENIZER = {
    field.name: declared for field, declared in options(*FLAG_GROUPS) if declared.role is Role.TOKENIZER
}


def of(state: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Read the flags in a checkpoint's common state. A flag that is newer had its default."""
    if "args" not in state:
        raise UserError(f"{folder} records no flags; load it with megatron.core.dist_checkpointing.")
    return {**DEFAULTS, **state["args"]}


def of_model(state: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Read them as the model was built, which the script that trained it may have changed."""
    own = OwnParts.in_checkpoint(state) or OwnParts()
    return {**of(state, folder), **own.settings}


def describes_the_model(declared: Option) -> bool:
    return (declared.role in OF_THE_MODEL or declared.inherited) and not declared.names_code


def tokenizer_flags(state: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Give the flags that build the checkpoint's own copy of its tokenizer."""
    saved = of(state, folder)
    flags = {name: saved[name] for name, declared in TOKENIZER.items() if not declared.per_machine}
    return flags | {name: str(path) for name, path in tokenizer_paths(state, folder).items()}


def tokenizer_paths(state: Mapping[str, Any], folder: Path) -> dict[str, Path]:
    """List them by flag. A checkpoint may not set --trust-remote-code, say, or name an outside file."""
    for flag, name in state["tokenizer"].items():
        is_path = flag in TOKENIZER and TOKENIZER[flag].per_machine
        if not is_path or name == ".." or Path(str(name)).name != name:
            raise UserError(
                f"{folder} gives its tokenizer as {flag} = {name!r}, which a checkpoint may not do. "
                "Get another copy of it."
            )
    return {flag: folder / name for flag, name in state["tokenizer"].items()}


def changed_since(args: Args, folder: Path) -> list[str]:
    """List the flags that make this another run than the one that wrote `folder`."""
    state = load_json_state(folder)
    saved = of(state, folder)
    load, save = saved["load"], saved["save"]
    only_continued = load and save and Path(load).resolve() == Path(save).resolve()
    if args.load is None and only_continued:
        saved["load"] = None
    now = validation.values(args)
    if "data" in state:  # Its files are known by their content, wherever they lie now.
        saved |= {field.name: now[field.name] for field, o in options(*FLAG_GROUPS) if o.per_machine}
    if args.skip_train:  # It needs no schedule.
        saved |= {name: now[name] for name in defaults({Role.OBJECTIVE}, *FLAG_GROUPS)}
    changed = differences(now, saved, OF_THE_RUN) | _other_balancing(now, saved)
    return [validation.flag_of(name) for name in changed]


def differences(now: Flags, then: Flags, roles: Collection[Role]) -> dict[str, str]:
    """List the flags of `roles` that differ in effect, each with a sentence that says how."""
    ours, theirs = SimpleNamespace(**now), SimpleNamespace(**then)
    found = list(differing(ours, theirs, roles, *FLAG_GROUPS))
    if Role.BEHAVIOUR in roles and has_own_code(ours) and has_own_code(theirs):
        found += differing(ours, theirs, {Role.BEHAVIOUR}, *FLAG_GROUPS, all_are_read=True)
    return {field.name: _sentence(field.name, now, then) for field, _ in found}


def changes_of_objective(now: Flags, then: Flags) -> list[str]:
    changes = [*differences(now, then, {Role.OBJECTIVE}).values(), *_other_balancing(now, then).values()]
    if now["num_moe_experts"] and now["micro_batch_size"] != then["micro_batch_size"]:
        changes.append(f"{_sentence('micro_batch_size', now, then)} Experts are balanced over a micro-batch.")
    return changes


def _other_balancing(now: Flags, then: Flags) -> dict[str, str]:
    """Report a change of the balancing type.

    Among the losses, a change is one of the objective. The other types change what the weights compute.
    """
    name = "moe_router_load_balancing_type"
    return {name: _sentence(name, now, then)} if now["num_moe_experts"] and now[name] != then[name] else {}


def _sentence(name: str, now: Flags, then: Flags) -> str:
    flag, ours, theirs = validation.flag_of(name), _in_words(name, now[name]), _in_words(name, then[name])
    return f"{flag} ({name}) is {ours} now and {theirs} in the checkpoint."


def _in_words(name: str, value: Any) -> Any:
    if isinstance(value, bool):
        return "not given" if value == DEFAULTS[name] else "given"
    return " ".join(value) if isinstance(value, list) and all(isinstance(x, str) for x in value) else value


def data_changes(args: Args, saved: Flags) -> list[str]:
    """List the changes that may reorder the data.

    Sample n is a function of these flags, and a resumed run goes on from its n.
    """
    return list(differences(validation.values(args), saved, {Role.DATA_ORDER, Role.LENGTH}).values())


def model_words(saved: Flags) -> Iterator[str]:
    """Spell the model's command line, without defaults and flags that it does not read."""
    flags = SimpleNamespace(**saved)
    for field, declared in options(GPTConfig):
        value = saved[field.name]
        is_needed = declared.required or declared.is_read(flags)
        if declared.role in OF_THE_MODEL and value != field.default and is_needed:
            yield from words(declared, value)


def words(declared: Option, value: Any) -> Iterator[str]:
    """Spell one flag, whose value is not its default."""
    yield declared.flags[0]
    if declared.parse:
        yield str(value).replace(" ", "").strip("()")
    elif not isinstance(value, bool):
        yield from map(str, as_list(value))
