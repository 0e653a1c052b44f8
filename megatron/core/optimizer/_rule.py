"""What an update rule is. The rules themselves are listed in `_rules.py`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from megatron.core._base.sharding import Placed, Sharding
from megatron.core.optimizer._parameters import is_matrix

if TYPE_CHECKING:  # The config takes its choices from the rules.
    from megatron.core.optimizer.optimizer_config import OptimizerConfig

Settings = Mapping[str, Any]
"""A parameter group: `lr`, `weight_decay` and the rule's own `settings`, as they are at this step."""


@dataclass(frozen=True)
class Batch:
    """Some weights of one parameter group, all in fp32 or all in float64. Each list has an entry a weight.

    The tensors are flat slices of their parameters, cut anywhere.
    """

    parameters: list[Placed]
    weights: list[Tensor]
    state: dict[str, list[Tensor]]
    """By the names that the rule's `state` gives."""
    raw_gradients: list[Tensor]
    divisor: float
    """Dividing a raw gradient by this removes the loss scale and clips it."""
    step: int
    """Counts the steps that were taken, from 1."""
    clear_gradients: bool = False
    """The rule must leave the raw gradients at zero. Only asked of one that `can_clear_gradients`."""

    def gradients(self) -> list[Tensor]:
        """Return copies of the gradients, unscaled and clipped."""
        return [gradient / self.divisor for gradient in self.raw_gradients]

    def fused_grad_scale(self) -> Tensor | None:
        """Return the `grad_scale` by which torch's fused optimizers divide the raw gradients in passing.

        They take it only in fp32, so float64 gradients are divided here, in place. Call this once.
        """
        if self.divisor == 1:
            return None
        if self.raw_gradients[0].dtype == torch.float64:
            torch._foreach_div_(self.raw_gradients, self.divisor)
            return None
        return self.raw_gradients[0].new_full((), self.divisor)


class UpdateRule(ABC):
    """Turns gradients into new weights.

    The optimizer does the rest for every rule alike: it clips, skips bad steps, keeps master weights, and
    allocates, splits and saves the state.
    """

    fallback: ClassVar[str | None] = None
    """The name of the rule for the parameters that this one declines in `takes`."""

    def __init__(self, config: "OptimizerConfig") -> None:
        self.config = config

    @abstractmethod
    def state(self) -> dict[str, str]:
        """Name each tensor that the rule keeps for a weight, with its storage: fp32, bf16 or fp16.

        Each has the weight's shape, starts at zero, and is saved under its name.
        """

    @abstractmethod
    def update(self, batch: Batch, settings: Settings) -> None:
        """Change the batch's weights and state in place, each element by itself."""

    def settings(self) -> dict[str, Any]:
        """Return what the rule's parameter groups hold beside the learning rate and the weight decay."""
        return {}

    def mup_settings(self, is_hidden: bool, width: float) -> dict[str, float]:
        """Return what muP changes in a group, for a model `width` times as wide as its base."""
        return {"lr_mult": 1 / width} if is_hidden else {}

    def cautions(self, uses_mup: bool) -> Iterator[str]:
        """Yield warnings about settings that do not do what a user may expect."""
        yield from ()

    def takes(self, parameter: Placed) -> bool:
        """Say whether the rule updates this parameter. Only a rule with a `fallback` is asked."""
        return True

    def can_clear_gradients(self, weight: Tensor) -> bool:
        """Say whether `update` can zero the gradient of this weight in passing."""
        return False


class MatrixRule(UpdateRule):
    """A rule in which an element's move depends on its whole matrix. Its state is stored in fp32.

    After `update`, the optimizer brings the `directions` of each matrix together on one rank, has them
    transformed there, and subtracts `lr` times the result from the weights.
    """

    def takes(self, parameter: Placed) -> bool:
        return is_matrix(parameter)

    @abstractmethod
    def directions(self, batch: Batch, settings: Settings) -> Iterator[Tensor]:
        """Yield a tensor for each weight, element by element, and change nothing."""

    @abstractmethod
    def transform(self, matrices: Tensor) -> Tensor:
        """Turn whole directions [n, rows, columns] into moves of that shape. It may overwrite them."""

    @abstractmethod
    def flops(self, rows: int, columns: int) -> int:
        """Count the work of transforming one matrix, by which matrices are dealt out and runs planned."""

    def matrix_rows(self, sharding: Sharding) -> tuple[int, ...]:
        """Say how a weight's rows part into matrices, in the manner of `Sharding.matrix_rows`."""
        return sharding.matrix_rows or (sharding.shape[-2],)

    def matrix_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        """Return the dtype in which directions are sent and transformed."""
        return torch.promote_types(weight_dtype, torch.float32)
