"""The public names as Markdown: `python -m megatron._tools._api_page > docs/api.md`.

A name is public if it is in the `__all__` of a module whose path has no part that starts with an underscore.
"""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from megatron.core._base import import_only
from megatron.core._base.options import Config

_HEAD = """# Public names

Look up what you can import, and from where. [Use as a library](library.md) shows how the names work
together, and `help(NAME)` in Python has the types and the whole docstring.

These names, their arguments and [the flags](flags.md) are the public interface. If one changes,
[the changelog](../CHANGELOG.md) has the upgrade step. Anything else, and every module or attribute that
starts with an underscore, may change without notice. `make docs` generates this page from each module's
`__all__`.
"""
_PACKAGES = ("megatron.core", "megatron.training")
_MOST_FIELDS_SHOWN = 12


def public_modules() -> Iterator[ModuleType]:
    for name in _PACKAGES:
        found = pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}.")
        for path in [name, *(info.name for info in found if "._" not in info.name)]:
            module = importlib.import_module(path)
            if getattr(module, "__all__", None):
                yield module


def page() -> Iterator[str]:
    yield _HEAD
    modules = list(public_modules())
    for module in modules:
        yield f"## `{module.__name__}`\n"
        if summary := _first_paragraph(module):
            yield f"{summary}\n"
        by_home: dict[str, list[str]] = {}
        for name in sorted(set(module.__all__) - set(import_only.names_in(module.__name__))):
            by_home.setdefault(_home(name, module, modules), []).append(name)
        for name in by_home.pop(module.__name__, []):
            yield _entry(name, getattr(module, name))
        for home, names in by_home.items():
            listed = ", ".join(f"`{name}`" for name in names)
            yield f"- {listed}: see [`{home}`](#{home.replace('.', '')})"
        yield ""


def _home(name: str, module: ModuleType, modules: list[ModuleType]) -> str:
    """Choose where a name that several modules have is described: where it is defined, if that is public."""
    value = getattr(module, name)
    holders = [m.__name__ for m in modules if name in m.__all__ and getattr(m, name) is value]
    defined_in = getattr(value, "__module__", "")
    return defined_in if defined_in in holders else holders[-1]


def _entry(name: str, value: Any) -> str:
    if inspect.ismodule(value):
        return f"- `{name}`: the module `{value.__name__}`"
    if not callable(value) or value is Any:
        return f"- `{name}`"
    if isinstance(value, enum.EnumMeta):
        return f"- `{name}`: one of {', '.join(f'`{member}`' for member in value.__members__)}"
    summary = _first_paragraph(value)
    return f"- `{name}({_arguments(value)})`" + (f": {summary}" if summary else "")


def _arguments(value: Any) -> str:
    """Leave out the types and all but plain defaults, which print differently in each version of torch."""
    if dataclasses.is_dataclass(value) and len(dataclasses.fields(value)) > _MOST_FIELDS_SHOWN:
        return "..."
    signature = inspect.signature(value)
    parameters = []
    for parameter in signature.parameters.values():
        is_plain = parameter.default is None or type(parameter.default) in (bool, int, float, str)
        default = parameter.default if is_plain or parameter.default is parameter.empty else ...
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))[1:-1].replace("=Ellipsis", "=...")


def _first_paragraph(value: Any) -> str:
    text = value.__doc__ or ""
    if text.startswith(f"{getattr(value, '__name__', '')}("):  # What a dataclass without a docstring gets.
        return ""
    paragraphs = text.split("\n\n")
    if isinstance(value, type) and issubclass(value, Config) and len(paragraphs) > 1:
        del paragraphs[0]  # It is the heading of the class's flags in `--help`.
    return " ".join(paragraphs[0].split()).rstrip(":")


if __name__ == "__main__":
    print("\n".join(page()), end="")
