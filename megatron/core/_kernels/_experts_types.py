"""What the expert function and its back ends pass each other."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron.core._kernels.activation import Activation

Assignments = int | list[int] | None
"""The pairs of a token and an expert of this rank, if the host knows them: in all, or in FP8 by expert."""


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
        """Say why this back end cannot run such a layer, or None if it can."""

    def forward(
        self, layer: Layer, expert_ids: Tensor, assignments: int | None, for_backward: bool
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the output, and what `backward` needs: the plan and the first GEMM's output."""

    def saved_like(self, layer: Layer, assignments: int, for_backward: bool) -> list[Tensor]:
        """Return empty tensors like those that `forward` saves, for `torch.compile`."""

    def backward(
        self, layer: Layer, saved: Sequence[Tensor], grad: Tensor, into: ExpertGradients
    ) -> tuple[Tensor, Tensor]:
        """Add the weights' gradients to `into`; return those of the tokens and the probs."""


class Gemms(Protocol):
    """The three grouped matrix products. They are all that a library has to supply to become a back end.

    `ends` [E], int32 on the device, is one past each expert's last row; a group may be empty, even all of
    them. Rows from `ends[-1]` on, of which there is at least one, may hold NaN and may be left unwritten.
    Operands are contiguous and have one dtype. `weights` and `total` may start at any address.
    """

    def unsuitable(self, device: torch.device, dtype: torch.dtype, hidden: int, ffn: int) -> str | None:
        """Say why these products cannot serve such a layer, or None if they can."""

    def forward(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """Compute rows weights[e]': [R, out] from [R, in] and [E, out, in]."""

    def input_grad(self, grad: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """Compute grad weights[e]: [R, in] from [R, out] and [E, out, in]."""

    def weight_grad(self, total: Tensor, grad: Tensor, rows: Tensor, ends: Tensor) -> None:
        """Add grad' rows to total[e]: [E, out, in] from [R, out] and [R, in].

        `total` is fp32 or has the operands' dtype. For a bias, `in` is only 16 bytes wide.
        """
