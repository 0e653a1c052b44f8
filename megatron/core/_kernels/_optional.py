"""Triton is optional, so the modules that need it are imported on first use."""

from importlib import import_module
from types import ModuleType


def triton_kernels(module: str = "") -> ModuleType:
    """A module of `_triton`, or that package itself. Without Triton, a `UserError` says how to get it."""
    return import_module(f"{__package__}._triton.{module}".rstrip("."))
