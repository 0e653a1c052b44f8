"""Keyed normal numbers, for initial weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron.core._base import rng
from megatron.core._kernels import _cpp


def normal(key: int, origin: Sequence[int], shape: Sequence[int], device: torch.device) -> Tensor:
    """`rng.normal` over a box, bit for bit."""
    coordinates = rng.grid(origin, shape, device)
    if not (math.prod(shape) and _cpp.takes(torch.empty(1, dtype=torch.float32, device=device))):
        return rng.normal(key, *coordinates)
    values = torch.empty(shape, dtype=torch.float64, device=device)
    _cpp.run("symmetric", *rng.addends(shape, key, *coordinates), values, math.prod(shape[:-1]), shape[-1])
    return rng.to_normal(values)
