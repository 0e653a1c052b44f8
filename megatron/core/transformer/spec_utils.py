"""Specs: which classes a layer is built from."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from megatron.core._base import own_code
from megatron.core._base.errors import UserError

__all__ = ["ModuleSpec", "build_module", "get_submodules", "import_module"]


@dataclass
class ModuleSpec:
    """Says how to build a module: its class, extra keywords for it, and the specs of its parts."""

    module: Any
    params: dict[str, Any] = field(default_factory=dict)
    submodules: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return build_module(self, *args, **kwargs)


def build_module(spec_or_module: Any, *args: Any, **kwargs: Any) -> Any:
    """Construct a class or a spec. A plain function is returned as it is."""
    spec = spec_or_module if isinstance(spec_or_module, ModuleSpec) else ModuleSpec(spec_or_module)
    if inspect.isfunction(spec.module):
        return spec.module
    if spec.submodules is not None:
        kwargs["submodules"] = spec.submodules
    return spec.module(*args, **spec.params, **kwargs)


def import_module(module_path: Sequence[str]) -> Any:
    """Import the object that a (module, name) pair names, as `--spec` does."""
    module, name = module_path
    return own_code.find(module, name, given=f"--spec {module} {name}")


def get_submodules(spec: Any) -> Any:
    """Return the specs of the parts of a `ModuleSpec`, or of a `functools.partial` that was given some."""
    given = spec.keywords if isinstance(spec, partial) else getattr(spec, "__dict__", {})
    if "submodules" not in given:
        raise UserError(f"{spec!r} has no submodules; give a ModuleSpec.")
    return given["submodules"]


def build_part(spec: Any, **offered: Any) -> Any:
    """Construct a part with those of the `offered` keywords that it takes."""
    cls = spec.module if isinstance(spec, ModuleSpec) else spec
    return build_module(spec, **{name: value for name, value in offered.items() if _takes(cls, name)})


def _takes(cls: Any, keyword: str) -> bool:
    """Say whether the constructor takes the keyword. One with **kwargs is taken to pass them to its base."""
    for candidate in getattr(cls, "__mro__", [cls]):
        parameters = inspect.signature(candidate).parameters
        if keyword in parameters or not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return keyword in parameters
    return False
