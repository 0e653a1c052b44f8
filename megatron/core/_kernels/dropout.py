"""Dropout whose mask is a function of a key and of each element's global coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from megatron.core import _rng
from megatron.core._kernels.backends import triton_kernel


@dataclass(frozen=True)
class Dropout:
    probability: float
    key: int
    coordinates: Sequence[Tensor]
    """Together they broadcast to the shape of the input."""
    origin: tuple[int, ...] = ()
    """Tells this block of elements from all others, for a fused kernel that draws its own mask."""

    def __call__(self, x: Tensor, backend: str = "auto") -> Tensor:
        if kernel := triton_kernel(backend, "dropout", x):
            return kernel(x, self.probability, self.key, self.coordinates)
        dropped = _rng.bernoulli(self.probability, self.key, *self.coordinates)
        return x.masked_fill(dropped, 0) / (1 - self.probability)
