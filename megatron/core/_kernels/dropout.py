"""Dropout whose mask is a function of a key and of each element's global coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from megatron.core import _rng


@dataclass(frozen=True)
class Dropout:
    probability: float
    key: int
    coordinates: Sequence[Tensor]
    """Together they broadcast to the shape of the input."""
    origin: tuple[int, ...] = ()
    """Tells this block of elements from all others, for a fused kernel that draws its own mask."""

    def __call__(self, x: Tensor) -> Tensor:
        dropped = _rng.bernoulli(self.probability, self.key, *self.coordinates)
        return x.masked_fill(dropped, 0) / (1 - self.probability)
