"""What the cases of the experts and of a dense MLP say about their activation."""

from dataclasses import dataclass
from typing import Any

import torch

from megatron.core._kernels._proof.case import Case
from megatron.core._kernels.activation import FUNCTIONS, Activation

# Kernels take both at run time, so the trials need not use the model's, which their values might never reach.
_OFFSET = 0.75
_LIMIT = 0.5
"""It cuts from a tenth to two thirds of a trial's values, and is exact in every dtype."""


@dataclass(frozen=True, kw_only=True)
class ActivatedCase(Case):
    function: str | None
    """None for the user's own, which only torch's operations run. The trials then use another."""
    gated: bool
    has_offset: bool = False
    has_limit: bool = False

    @staticmethod
    def fields_for(activation: Activation) -> dict[str, Any]:
        return {
            "function": activation.name,
            "gated": activation.gated,
            "has_offset": activation.offset != 0,
            "has_limit": activation.limit is not None,
        }

    @property
    def activation(self) -> Activation:
        """Return the activation that the trials use."""
        function = FUNCTIONS[self.function] if self.function else torch.tanh
        offset = _OFFSET if self.has_offset else 0.0
        return Activation(function, self.gated, offset, _LIMIT if self.has_limit else None)
