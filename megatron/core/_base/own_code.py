"""Finds the classes and specs that a user names in a flag."""

import importlib
import os
import sys
from operator import attrgetter
from typing import Any

from megatron.core._base.errors import UserError


def find(module_name: str, name: str, given: str) -> Any:
    """Import `name` from a module, which may lie in the working folder. Errors start with `given`."""
    if not all(part.isidentifier() for part in name.split(".")) or not _is_module_name(module_name):
        raise UserError(f"{given} names no Python object; give a module without .py, and a name in it.")
    if os.getcwd() not in sys.path:  # Last, so that no file there hides an installed package.
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise UserError(f"{given} cannot be imported: {_why(error, module_name)}") from error
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise UserError(f"{given} cannot be found: {module.__file__} has no {name}.") from None


def _is_module_name(name: str) -> bool:
    return all(name.split(".")) and os.sep not in name and not name.endswith(".py")


def _why(error: Exception, module_name: str) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
        return f"there is no module {error.name} in {os.getcwd()} or on Python's path."
    return f"{module_name} raises {type(error).__name__}: {error}"
