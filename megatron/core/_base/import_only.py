"""Serves the table of `import_only_names.py`, through an import hook, so that its names need no files."""

import abc
import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

from megatron.core._base.errors import UserError
from megatron.core._base.import_only_names import ELSEWHERE, REFUSED, STAR_IMPORTED, TRIVIAL

_WAYS_OUT = {
    (module, name): way_out
    for way_out, modules in REFUSED.items()
    for module, names in modules.items()
    for name in names.split()
}
NAMES = [
    *_WAYS_OUT,
    *((module, name) for part in (ELSEWHERE, TRIVIAL) for module in part for name in part[module]),
]
"""Each entry of the table: its module, under `megatron`, and its name."""

_MODULES = {f"megatron.{module}" for module, _ in NAMES}
_PACKAGES = {module.rsplit(".", up)[0] for module in _MODULES for up in range(1, module.count("."))}


class _Refusing(abc.ABCMeta):
    """The type of a class that can be named, subclassed and tested for, but has no instances."""

    _refusal: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        is_subclass = "_refusal" not in vars(cls)
        raise UserError(f"{cls.__name__} cannot be built: {cls._refusal}" if is_subclass else cls._refusal)

    def __getattr__(cls, attribute: str) -> NoReturn:
        raise AttributeError(f"{cls.__name__}.{attribute} does not exist: {cls._refusal}")

    def __getitem__(cls, parameters: Any) -> type:
        return cls


@functools.cache
def _refused(name: str, way_out: str) -> type:
    """Make one class for a name, whichever modules list it."""
    refusal = f"megatron-moe does not have Megatron's {name}; the name exists only to be imported. {way_out}"
    return _Refusing(name, (), {"_refusal": refusal, "__doc__": refusal})


def look_up(module: str, name: str) -> Any:
    """Return what the table has for a name. A module with its own `__getattr__` ends it with this call."""
    path = module.removeprefix("megatron.")
    if (path, name) in _WAYS_OUT:
        return _refused(name, _WAYS_OUT[path, name])
    if name in ELSEWHERE.get(path, {}):
        return getattr(importlib.import_module(ELSEWHERE[path][name]), name)
    if name in TRIVIAL.get(path, {}):
        return TRIVIAL[path][name]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def names_in(module: str) -> list[str]:
    """List the names that the table gives a module. They are no part of the public interface."""
    return [name for path, name in NAMES if f"megatron.{path}" == module]


class _Loader:
    """Runs a module's file, if it has one, and then lets the table answer for the names it lacks."""

    def __init__(self, of_the_file: Any = None) -> None:
        self._of_the_file = of_the_file

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        path = module.__name__
        if self._of_the_file is None:
            module.__all__ = names_in(path)
        else:
            module.__loader__ = module.__spec__.loader = self._of_the_file
            self._of_the_file.exec_module(module)
            if path.removeprefix("megatron.") in STAR_IMPORTED:
                module.__all__ = [*module.__all__, *names_in(path)]
        vars(module).setdefault("__getattr__", functools.partial(look_up, path))


class _Finder:
    """Finds the modules of the table, and the packages on the way to them."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _MODULES and name not in _PACKAGES:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:  # A folder with no __init__.py has no loader.
            without_a_file: Any = _Loader()
            return ModuleSpec(name, without_a_file, is_package=True)
        if name in _MODULES:
            spec.loader = _Loader(spec.loader)
        return spec


def install() -> None:
    """Put the hook ahead of Python's own finders, which would load our modules without the table."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
