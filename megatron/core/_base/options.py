"""Config fields that are also flags: one declaration gives the default, the help text and the checks."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from math import isfinite
from typing import Any, ClassVar

from megatron.core._base.errors import ConfigError
from megatron.core._base.roles import Role

Rule = Callable[[Any], Iterator[str]]
"""Yields one message per problem it finds in a config."""


@dataclass(frozen=True)
class Option:
    """What a field declares beside its name, type and default."""

    help: str
    role: Role
    when: Callable[[Any], Any] | None = None
    """Whether a run reads the field. If not, it is never compared, and typing another value is refused."""
    tolerated: bool = False
    """Megatron's usual command lines give it where it is not read, so that is not refused."""
    effect: Callable[[Any], Any] | None = None
    """What is compared with a checkpoint in place of the value, if several values mean the same."""
    inherited: bool = False
    """`--use-checkpoint-args` takes it from the checkpoint only if it is not typed, whatever its role."""
    names_code: bool = False
    """Its value is imported, so it is never taken from a checkpoint."""
    may_be_empty: bool = False
    """Otherwise an empty word is refused, as it is usually a shell variable that was not set."""
    per_machine: bool = False
    """It may differ between the ranks, as paths do."""
    absolute: Callable[[Any], Any] | None = None
    """Spells a value that holds paths so that it means the same in any working folder."""
    flags: tuple[str, ...] = ()
    """Spellings, when not the field's name with dashes. A switch sets the opposite of the default."""
    choices: tuple[Any, ...] = ()
    min: float | None = None
    max: float | None = None
    above: float | None = None
    below: float | None = None
    required: bool = False
    derive: Callable[[Any], Any] | None = None
    """Gives the value of a field left at None, from the fields declared before it."""
    parse: Callable[[str], Any] | None = None
    """Reads one word of the command line, when the field's type cannot. Raises ValueError."""
    unsupported: bool = False
    """Only the default is implemented. `help` is then the way out."""

    def is_read(self, values: Any) -> bool:
        return self.when is None or bool(self.when(values))


def option(default: Any, help: str, *, role: Role, **details: Any) -> Any:
    """Declare a dataclass field that is also a command-line flag. `details` are the fields of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(help, role, **details)})


def tool_option(default: Any, help: str, **details: Any) -> Any:
    """Declare a flag of a tool, which no checkpoint records."""
    return option(default, help, role=Role.OPERATION, **details)


def no_effect(default: Any, reason: str, **details: Any) -> Any:
    """Declare a flag of Megatron's that is accepted and changes nothing."""
    return option(default, reason, role=Role.NO_EFFECT, **details)


def with_default(base: type, name: str, default: Any, **changes: Any) -> Any:
    """Declare again, with another default, an option that a subclass inherits from `base`."""
    (inherited,) = (field for field in dataclasses.fields(base) if field.name == name)
    declared = dataclasses.replace(inherited.metadata["option"], **changes)
    return dataclasses.field(default=default, metadata={"option": declared})


def options(*classes: type) -> Sequence[tuple[dataclasses.Field[Any], Option]]:
    """List each flag-bearing field of `classes` once, with `flags` filled in."""
    return _options_of(classes)


@cache
def _options_of(classes: tuple[type, ...]) -> Sequence[tuple[dataclasses.Field[Any], Option]]:
    found = {}
    for field in (field for cls in classes for field in dataclasses.fields(cls)):
        if "option" in field.metadata and field.name not in found:
            declared: Option = field.metadata["option"]
            prefix = "--no-" if field.default is True else "--"
            flags = declared.flags or (prefix + field.name.replace("_", "-"),)
            found[field.name] = field, dataclasses.replace(declared, flags=flags)
    return tuple(found.values())


def defaults(roles: Collection[Role], *classes: type) -> dict[str, Any]:
    """Give the default of each field of `classes` that has one of `roles`."""
    return {field.name: field.default for field, declared in options(*classes) if declared.role in roles}


def differing(
    ours: Any, theirs: Any, roles: Collection[Role], *classes: type, all_are_read: bool = False
) -> Iterator[tuple[dataclasses.Field[Any], Option]]:
    """List the fields of `roles` that both sides read, and in which they differ in effect."""
    for field, declared in options(*classes):
        if declared.role not in roles or getattr(ours, field.name) == getattr(theirs, field.name):
            continue
        is_read = all_are_read or (declared.is_read(ours) and declared.is_read(theirs))
        if is_read and (declared.effect is None or declared.effect(ours) != declared.effect(theirs)):
            yield field, declared


class Config:
    """Base of config dataclasses: derives unset fields and reports every problem at once."""

    _rules: ClassVar[Sequence[Rule]] = ()
    _remarks: ClassVar[Sequence[Rule]] = ()
    """They yield the trainer's start-up lines on features that are on by default, or cannot apply."""

    def __post_init__(self) -> None:
        if problems := resolve(self, [type(self)]):
            raise ConfigError(problems)


def resolve(values: Any, classes: Sequence[type[Config]], invalid: Iterable[str] = ()) -> list[str]:
    """Fill in the derived attributes of `values` and return all that is wrong with it.

    A derivation or rule that reads an invalid field is dropped, so one mistake gives one message.
    """
    problems: list[str] = []
    broken = set(invalid)
    view = _ValidFields(values, broken)
    for field, declared in options(*classes):
        try:
            if getattr(view, field.name) is None and declared.derive:
                setattr(values, field.name, declared.derive(view))
            elif problem := _field_problem(getattr(values, field.name), field.default, declared):
                problems.append(problem)
                broken.add(field.name)
        except _InvalidField:
            broken.add(field.name)
    for rule in dict.fromkeys(rule for cls in classes for rule in cls._rules):
        with suppress(_InvalidField):
            for problem in rule(view):
                problems.append(problem)
    return problems


class _InvalidField(Exception):
    pass


class _ValidFields:
    def __init__(self, values: Any, invalid: Collection[str]) -> None:
        self._values, self._invalid = values, invalid

    def __getattr__(self, name: str) -> Any:
        if name in self._invalid:
            raise _InvalidField
        return getattr(self._values, name)


def _field_problem(value: Any, default: Any, declared: Option) -> str | None:
    flag = declared.flags[0]
    if value is None:
        return f"{flag} is required. {declared.help}" if declared.required else None
    if declared.unsupported and value != default:
        given = flag if isinstance(value, bool) else f"{flag} {value}"
        return f"{given} is not supported. {declared.help}"
    for item in value if isinstance(value, list | tuple) else [value]:
        if declared.choices and item not in declared.choices:
            return f"{flag} {item} is not supported; choose from {', '.join(map(str, declared.choices))}."
        if isinstance(item, int | float) and (expected := _violated_bound(item, declared)):
            return f"{flag} {item} is out of range; it must be {expected}."
    return None


def _violated_bound(number: float, declared: Option) -> str | None:
    if not isfinite(number):
        return "finite"
    if declared.min is not None and number < declared.min:
        return f"at least {declared.min}"
    if declared.max is not None and number > declared.max:
        return f"at most {declared.max}"
    if declared.above is not None and number <= declared.above:
        return f"above {declared.above}"
    if declared.below is not None and number >= declared.below:
        return f"below {declared.below}"
    return None
