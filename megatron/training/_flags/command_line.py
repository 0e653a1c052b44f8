"""Command lines read into config dataclasses, with every mistake reported at once."""

import argparse
import dataclasses
import difflib
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from megatron.core._base.errors import ConfigError
from megatron.core._base.options import Config, Option, options, resolve
from megatron.core._base.roles import Role
from megatron.training._flags.settings_file import Entry, Settings

C = TypeVar("C", bound=Config)


@dataclasses.dataclass
class CommandLine:
    """A command line as read, before the configs' own checks."""

    values: argparse.Namespace
    """Every flag-bearing field of the configs, by field name."""
    problems: list[str]
    unreadable: set[str]
    """Fields whose words could not be read."""
    given: set[str]
    """Fields that the command line, or a settings file, set."""


def parse(
    argv: Sequence[str], classes: Sequence[type[Config]], prog: str, description: str
) -> argparse.Namespace:
    """Return the checked values of the flags of `classes`, or raise one ConfigError with every problem."""
    line = read(argv, classes, prog, description)
    if problems := line.problems + resolve(line.values, classes, line.unreadable):
        raise ConfigError(problems)
    return line.values


def build(cls: type[C], values: argparse.Namespace, **more: Any) -> C:
    """Make the config `cls` from parsed flags, and from `more` for its other fields."""
    return cls(**{field.name: getattr(values, field.name) for field, _ in options(cls)} | more)


def read(
    argv: Sequence[str],
    classes: Sequence[type[Config]],
    prog: str,
    description: str,
    ignore_unknown: bool = False,
    absent: Mapping[str, str] | None = None,
    filed: Settings | None = None,
) -> CommandLine:
    """Convert the words of `argv` to the fields' types. `--help` prints the flags and exits.

    `absent` has the way out for each pattern of flags that are known, but not supported. `filed` gives the
    flags that `argv` does not.
    """
    if "--help" in argv or "-h" in argv:
        _help_parser(classes, prog, description).parse_args(["--help"])
    # argparse stops at its first error. Here it only groups words under flags, which cannot fail.
    splitter = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for field, declared in options(*classes):
        splitter.add_argument(*declared.flags, dest=field.name, nargs="*")
    grouped, unknown = splitter.parse_known_args(argv)
    typed, filed = vars(grouped), filed or Settings()

    name_of = {flag: field.name for field, declared in options(*classes) for flag in declared.flags}
    flags = [word for at, word in enumerate(unknown) if at == 0 or re.match(r"-[-a-zA-Z]", word)]
    strangers = [(word.partition("=")[0], "") for word in flags]
    strangers += [(flag, f"{entry.place}: ") for flag, entry in filed.entries.items() if flag not in name_of]
    line = CommandLine(argparse.Namespace(), list(filed.problems), set(), set())
    for flag, place in strangers:
        if problem := _unknown_flag(flag, list(name_of), absent or {}, ignore_unknown):
            line.problems.append(place + problem)

    entries = {name_of[flag]: entry for flag, entry in filed.entries.items() if flag in name_of}
    for field, declared in options(*classes):
        setattr(line.values, field.name, field.default)
        _set(line, field, declared, typed.get(field.name), entries.get(field.name))
    return line


def _set(
    line: CommandLine,
    field: dataclasses.Field[Any],
    declared: Option,
    words: list[str] | None,
    entry: Entry | None,
) -> None:
    """Take a field's value from the words after its flag, or else from its entry in a file."""
    is_switch = _word_type(field)[0] is bool
    try:
        if entry and words == ["null"]:
            return
        if entry and words == ["false"] and is_switch:
            value = field.default
        elif words is not None:
            value = _convert(words, field, declared)
        elif entry and is_switch:
            value = field.default != entry.is_on()
        elif entry and not entry.is_unset:
            value = _convert(_words_of(entry, field, declared), field, declared)
        elif entry and field.default is not None and not entry.is_megatrons:
            raise ValueError(f"it cannot be unset; give a value, or drop the key to get {field.default}")
        else:
            return
        setattr(line.values, field.name, value)
    except ValueError as error:
        where = f"{entry.place}: " if entry and words is None else ""
        line.problems.append(f"{where}{' '.join([declared.flags[0], *(words or [])])}: {error}.")
        line.unreadable.add(field.name)
    line.given.add(field.name)


def _words_of(entry: Entry, field: dataclasses.Field[Any], declared: Option) -> list[str]:
    words = entry.words(several=_word_type(field)[1] and not declared.parse)
    return [f"[{words[0]}]"] if declared.parse and entry.is_list else words


def describe(field: dataclasses.Field[Any], declared: Option) -> str:
    """Give a flag's help text, with its choices and default."""
    text = declared.help
    if declared.unsupported:
        text = f"Not supported. {text}"
    elif declared.role is Role.NO_EFFECT:
        text = f"No effect: {text}."
    if declared.choices:
        text += f" One of: {', '.join(map(str, declared.choices))}."
    if declared.max is not None and declared.max > 1:
        text += f" At most {declared.max:,}."
    if declared.required:
        return f"{text} Required."
    return text if field.default is None or field.type is bool else f"{text} Default: {field.default}."


def _word_type(field: dataclasses.Field[Any]) -> tuple[type, bool]:
    """Give the type of one word of the field's flag, and whether the flag takes several words."""
    members = typing.get_args(field.type) if isinstance(field.type, types.UnionType) else (field.type,)
    for member in members:
        if typing.get_origin(member) is list:
            return typing.get_args(member)[0], True
    return typing.cast(type, members[0]), False


def _convert(words: list[str], field: dataclasses.Field[Any], declared: Option) -> Any:
    kind, several = _word_type(field)
    if kind is bool:
        if words:
            raise ValueError("this is a switch and takes no value")
        return not field.default
    several = several and not declared.parse
    if not words or (len(words) > 1 and not several):
        raise ValueError("give one or more values" if several else "give exactly one value")
    if not (declared.may_be_empty or all(map(str.strip, words))):
        raise ValueError("its value is empty; is a shell variable not set?")
    values = [declared.parse(word) if declared.parse else _convert_word(word, kind) for word in words]
    return values if several else values[0]


def _convert_word(word: str, kind: Callable[[str], Any]) -> Any:
    try:
        return kind(word)
    except ValueError:
        raise ValueError(f"{word!r} is not a {'whole ' if kind is int else ''}number") from None


def _unknown_flag(flag: str, known: list[str], absent: Mapping[str, str], ignore_unknown: bool) -> str | None:
    if way_out := next((text for pattern, text in absent.items() if fnmatchcase(flag, pattern)), None):
        return f"{flag} is not supported. {way_out}"
    if ignore_unknown:
        return None
    close = difflib.get_close_matches(flag, known, n=1, cutoff=0.75)
    advice = f"did you mean {close[0]}?" if close else "--help lists the flags."
    return f"{flag} is not a known flag; {advice}"


def _help_parser(classes: Sequence[type[Config]], prog: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog, usage="%(prog)s [flags]", description=description)
    for title, members in sections(classes):
        group = parser.add_argument_group(title)
        for field, declared in members:
            kind, several = _word_type(field)
            text = describe(field, declared).replace("%", "%%")
            if kind is bool:
                group.add_argument(*declared.flags, help=text, action="store_true")
            else:
                count = "+" if several else None
                group.add_argument(*declared.flags, help=text, metavar=kind.__name__.upper(), nargs=count)
    return parser


def sections(
    classes: Sequence[type[Config]],
) -> Iterator[tuple[str, list[tuple[dataclasses.Field[Any], Option]]]]:
    """List each config's title, the first line of its docstring, with the flags that it introduces."""
    left = {field.name: (field, declared) for field, declared in options(*classes)}
    for cls in (base for group in classes for base in reversed(group.__mro__)):
        if members := [left.pop(name) for name in inspect.get_annotations(cls) if name in left]:
            yield (cls.__doc__ or "").splitlines()[0].rstrip("."), members
