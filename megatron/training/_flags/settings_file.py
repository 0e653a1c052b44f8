"""Flags in YAML files: as keys, or under `MODEL_ARGS` as in Megatron's tests and model zoo.

A file is only parsed, and no object is built from it. Each value stays the text that was written, for
the flag's own type to read, so `1e-2` is a number and `012` is twelve.
"""

import argparse
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from string import Template

import yaml

from megatron.core._base.errors import UserError
from megatron.core._base.options import Config, tool_option

FLAG = "--yaml-cfg"
_MEGATRONS_SECTION = "MODEL_ARGS"
_MOST_BYTES = 4 * 2**20
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("str", "int", "float", "bool", "null", "timestamp", "seq", "map")}
_SWITCH_STATES = {"true": True, "yes": True, "on": True, "": True, "false": False, "no": False, "off": False}


@dataclass(kw_only=True)
class SettingsFileFlags(Config):
    """Settings files."""

    settings_files: list[str] | None = tool_option(
        None,
        "YAML files with flags as keys. Later ones, and the command line, override earlier ones.",
        flags=(FLAG,),
    )


@dataclass(frozen=True)
class Entry:
    """One key of a file, with its value. The methods that read the value raise ValueError."""

    flag: str
    path: str
    place: str
    node: yaml.Node
    is_megatrons: bool
    """Its form is that of Megatron's launch scripts, which hand each value to a shell."""

    def is_on(self) -> bool:
        """Read the value of a switch. A key alone turns it on."""
        text = "false" if self.is_unset else _text(self.node).lower()
        if text not in _SWITCH_STATES:
            raise ValueError("this is a switch; give true or false")
        return _SWITCH_STATES[text]

    @property
    def is_unset(self) -> bool:
        is_null = self.node.tag == _TAG + "null" and self.node.value != ""
        return is_null or (self.is_megatrons and self.node.value == "false")

    def words(self, several: bool) -> list[str]:
        """Give the words that would follow the flag. For a flag of one word, a list is joined by commas."""
        if isinstance(self.node, yaml.SequenceNode):
            items = [_text(item) for item in self.node.value]
            return items if several else [",".join(items)]
        text = _text(self.node)
        if self.is_megatrons and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            text = text[1:-1]
        if several and text.startswith("[") and text.endswith("]"):
            text = text[1:-1]
        return text.split() if several else [text]

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)


@dataclass
class Settings:
    """What some files hold."""

    entries: dict[str, Entry] = field(default_factory=dict)
    """By flag, with hyphens for underscores."""
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read(argv: Sequence[str]) -> Settings:
    """Read all the files that a command line names."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument(FLAG, dest="paths", nargs="*", action="extend", default=[])
    settings = Settings()
    for path in finder.parse_known_args(argv)[0].paths:
        try:
            _add(settings, path)
        except UserError as error:
            settings.problems.append(str(error))
    return settings


def _add(settings: Settings, path: str) -> None:
    pairs = list(_pairs(_parsed(path), path))
    sections = {key.value: node for key, node in pairs}
    is_megatrons = _MEGATRONS_SECTION in sections
    if is_megatrons:
        for key, _ in pairs:
            if not key.value.isupper():
                raise UserError(f"{_place(path, key)}: put {key.value} under {_MEGATRONS_SECTION}.")
        if others := [name for name in sections if name != _MEGATRONS_SECTION]:
            settings.notes.append(f"Only {_MEGATRONS_SECTION} is read from {path}, not {', '.join(others)}.")
        pairs = list(_pairs(sections[_MEGATRONS_SECTION], path))
    for key, node in pairs:
        flag = "--" + key.value.removeprefix("--").replace("_", "-")
        if flag == FLAG:
            raise UserError(f"{_place(path, key)}: a file cannot name another; give both after {FLAG}.")
        settings.entries.pop(flag, None)
        settings.entries[flag] = Entry(flag, path, _place(path, key), node, is_megatrons)


def _parsed(path: str) -> yaml.Node:
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UserError(f"{FLAG} {path} cannot be read ({error.strerror}); check the path.") from None
    if len(content) > _MOST_BYTES:
        raise UserError(
            f"{FLAG} {path} is over {_MOST_BYTES >> 20} MB; put a long blend in --data-args-path."
        )
    try:
        root = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f"{path}, line {line} is not YAML ({error.problem}). Indent with spaces, and put quotes around a "
            "value that starts with [ or holds a colon."
        ) from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path} is not text ({error.reason}); save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply; give one `flag: value` on each line.") from None
    if root is None:
        raise UserError(f"{FLAG} {path} is empty; give one `flag: value` on each line.")
    return root


def _pairs(mapping: yaml.Node, path: str) -> Iterator[tuple[yaml.ScalarNode, yaml.Node]]:
    """List keys and values so that the last of a key wins: what `<<` merges in comes first."""
    waiting, merged, seen = [mapping], [], set()
    while waiting:  # Each node is opened once.
        node = waiting.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if not isinstance(node, yaml.MappingNode) or node.tag not in _PLAIN_TAGS:
            raise UserError(f"{_place(path, node)}: give one `flag: value` on each line.")
        own = []
        for key, value in node.value:
            if key.tag == _TAG + "merge":
                waiting += reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]
            elif value.tag not in _PLAIN_TAGS:
                raise UserError(
                    f"{_place(path, key)}: the file is read as data, so drop the tag {value.tag}."
                )
            elif isinstance(key, yaml.ScalarNode) and key.tag in _PLAIN_TAGS:
                own.append((key, value))
            else:
                raise UserError(f"{_place(path, key)}: a key must be the name of a flag.")
        merged.append(own)
    for own in reversed(merged):
        yield from own


def _place(path: str, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _text(node: yaml.Node) -> str:
    """Put in the environment's `$NAME` and `${NAME}`. `$$` is a dollar sign."""
    if not isinstance(node, yaml.ScalarNode) or node.tag not in _PLAIN_TAGS:
        raise ValueError("give a plain value or a list of them, as flags are not nested")
    template = Template(node.value)
    if unset := [name for name in template.get_identifiers() if name not in os.environ]:
        raise ValueError(f"${unset[0]} is not set; export it, or give this flag on the command line")
    if "${" in node.value and not template.is_valid():
        raise ValueError("a variable is written ${NAME}, with no default, and a dollar sign $$")
    return template.safe_substitute(os.environ)
