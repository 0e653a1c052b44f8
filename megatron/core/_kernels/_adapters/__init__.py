"""Other people's GPU libraries. None owns a parameter, and `auto` tries only FlashAttention and fla."""

from itertools import pairwise
from types import ModuleType

import torch
from torch import Tensor

from megatron.core._base.errors import UserError, require
from megatron.core._kernels._proof.case import Results
from megatron.core._kernels._proof.comparison import disagreement

DEVICE_TYPE = "cuda"


def load(module: str, needed_for: str, install: str, device: torch.device) -> ModuleType:
    """Import a library's module, or raise a `UserError` that says why it cannot work on `device`."""
    loaded = require(module, needed_for=needed_for, install=install)
    if device.type != DEVICE_TYPE:
        raise UserError(f"{needed_for} needs a GPU, since {module} does not run on {device.type}")
    return loaded


def row_counts(ends: Tensor) -> list[int]:
    """Count the rows of each expert. These libraries take them on the host, so this waits for the GPU."""
    return [end - start for start, end in pairwise([0, *ends.tolist()])]


def sample(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Draw normal values for a check, the same every time."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, device="cpu").to(device, dtype) for shape in shapes]


def require_close(flag: str, results: Results, expected: Results, precision: torch.dtype) -> None:
    if problem := disagreement(results, expected, precision):
        raise UserError(
            f"{flag} is wrong on this machine: on a small case, {problem}. Reinstall its library, or remove "
            "the flag."
        )
