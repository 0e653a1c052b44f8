"""Keyed normal numbers, for initial weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron.core import _rng
from megatron.core._kernels import _cpp


def normal(key: int, origin: Sequence[int], shape: Sequence[int], device: torch.device) -> Tensor:
    """`_rng.normal` over a box, bit for bit."""
    coordinates = _rng.grid(origin, shape, device)
    if not (math.prod(shape) and _cpp.takes(torch.empty(1, dtype=torch.float32, device=device))):
        return _rng.normal(key, *coordinates)
    values = torch.empty(shape, dtype=torch.float64, device=device)
    _cpp.run("symmetric", *_rng.addends(shape, key, *coordinates), values, math.prod(shape[:-1]), shape[-1])
    return _rng.to_normal(values)
