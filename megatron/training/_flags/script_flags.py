"""The flags that a user's script adds with an argparse parser, in settings files."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from megatron.training._flags.settings_file import Settings


def take_words(parser: ArgumentParser, filed: Settings) -> Iterator[str]:
    """Remove the parser's flags from `filed`, and spell them as a command line."""
    for action in parser._actions:
        for flag in action.option_strings:
            entry = filed.entries.pop(flag.replace("_", "-"), None)
            if entry is None or entry.is_unset:
                continue
            try:
                if action.nargs == 0:
                    if entry.is_on():
                        yield flag
                elif action.nargs in (None, "?"):
                    yield from (f"{flag}={word}" for word in entry.words(several=False))
                else:
                    yield from [flag, *entry.words(several=True)]
            except ValueError as error:
                filed.problems.append(f"{entry.place}: {flag}: {error}.")


def given(parser: ArgumentParser, values: Namespace) -> dict[str, Any]:
    """List those that are not at their default, as a settings file has them."""
    flags: dict[str, Any] = {}
    for action in parser._actions:
        value = getattr(values, action.dest, action.default)
        if not action.option_strings or value == action.default:
            continue
        if action.nargs != 0:
            flags[action.option_strings[-1]] = value
        elif action.const is None:  # --x and --no-x, in one action.
            flags[action.option_strings[0 if value else -1]] = True
        elif action.const == value:
            flags[action.option_strings[-1]] = True
    return flags
