"""Keyed normal numbers, for initial weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron.core._base import rng
from megatron.core._kernels import _cpp


def normal(key: int, origin: Sequence[int], shape: Sequence[int], device: torch.device) -> Tensor:
    """Compute `rng.normal` over a box, bit for bit."""
    coordinates = rng.grid(origin, shape, device)
    has_cpp = _cpp.takes(torch.empty(1, dtype=torch.float32, device=device))
    if not has_cpp or math.prod(shape) == 0:
        return rng.normal(key, *coordinates)
    values = torch.empty(shape, dtype=torch.float64, device=device)
    of_rows, of_columns = rng.addends(shape, key, *coordinates)
    _cpp.run("symmetric", of_rows, of_columns, values, math.prod(shape[:-1]), shape[-1])
    return rng.to_normal(values)
