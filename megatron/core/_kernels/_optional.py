"""Triton is optional, so the modules that need it are imported on first use."""

from importlib import import_module
from types import ModuleType


def triton_kernels(module: str = "") -> ModuleType:
    """Import a module of `_triton`, or that package. Without Triton, a `UserError` says how to get it."""
    return import_module(f"{__package__}._triton.{module}".rstrip("."))
