"""A router's choices, in the compact form that dispatchers and experts read."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

NOWHERE = -1


class Routing(NamedTuple):
    experts: Tensor
    """[T, k] expert numbers, or NOWHERE for a dropped choice."""
    probs: Tensor
    """[T, k] weights, in at least fp32. Zero where dropped."""

    @staticmethod
    def from_dense(probs: Tensor, is_chosen: Tensor, slots: int) -> "Routing":
        """Convert Megatron's pair, with the heaviest choice first. No token may have more than `slots`."""
        probs = probs.to(torch.promote_types(probs.dtype, torch.float32))
        experts = torch.where(is_chosen, probs.detach(), -math.inf).topk(slots).indices
        is_used = is_chosen.gather(1, experts)
        return Routing(
            torch.where(is_used, experts, NOWHERE), torch.where(is_used, probs.gather(1, experts), 0)
        )

    def as_map(self, num_experts: int) -> Tensor:
        """Mark where each token goes, as [T, E]."""
        table = self.experts.new_zeros(len(self.experts), 1 + num_experts, dtype=torch.bool)
        return table.scatter_(1, self.experts - NOWHERE, True)[:, 1:].contiguous()

    def as_probs(self, num_experts: int) -> Tensor:
        """Spread the weights over all experts, as [T, E]."""
        dense = self.probs.new_zeros(len(self.probs), num_experts)
        return dense.scatter_add_(1, self.experts.clamp(min=0), self.probs)


class DensePair(tuple[Tensor, Tensor]):
    """Megatron's `(probs, routing_map)`, with the choices that it was made from.

    So code that only looks at the pair costs no wait for the device, and changes no bit of the results.
    """

    _routing: Routing
    _versions: list[int]

    @classmethod
    def of(cls, tensors: tuple[Tensor, Tensor], routing: Routing) -> "DensePair":
        pair = cls(tensors)
        pair._routing, pair._versions = routing, pair._current_versions()
        return pair

    def original(self) -> Routing | None:
        """Return the choices, unless a tensor has been written to or that cannot be known."""
        if any(tensor.is_inference() for tensor in self) or self._versions != self._current_versions():
            return None
        return self._routing

    def _current_versions(self) -> list[int]:
        return [0 if tensor.is_inference() else tensor._version for tensor in self]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)
