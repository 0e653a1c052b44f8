"""What the expert function and its back ends pass each other."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron.core._kernels.activation import Activation


class ExpertWeights(NamedTuple):
    w1: Tensor
    """[E, f, h], or [E, 2f, h] with the gate half first."""
    w2: Tensor
    """[E, h, f]"""
    b1: Tensor | None = None
    """[E, f or 2f]"""
    b2: Tensor | None = None
    """[E, h]"""


class ExpertGradients(NamedTuple):
    """Buffers that the weights' gradients are added to; None where none is wanted."""

    w1: Tensor | None
    w2: Tensor | None
    b1: Tensor | None
    b2: Tensor | None


class Layer(NamedTuple):
    """One call's inputs. All are contiguous, the weights have the tokens' dtype, and T > 0."""

    tokens: Tensor
    probs: Tensor
    weights: ExpertWeights
    activation: Activation


class Backend(Protocol):
    def unsuitable(
        self, device: torch.device, dtype: torch.dtype, activation: Activation, hidden: int, ffn: int
    ) -> str | None:
        """Why this back end cannot run such a layer, or None if it can."""

    def forward(
        self, layer: Layer, expert_ids: Tensor, assignments: int | None, for_backward: bool
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The output, and what `backward` needs: the plan and the first GEMM's output."""

    def backward(
        self, layer: Layer, saved: Sequence[Tensor], grad: Tensor, into: ExpertGradients
    ) -> tuple[Tensor, Tensor]:
        """Add the weights' gradients to `into`; return those of the tokens and the probs."""
