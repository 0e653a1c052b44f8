"""A router's choices, in the compact form that dispatchers and experts read."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

NOWHERE = -1


@dataclass(frozen=True)
class Routing:
    experts: Tensor
    """[T, k] expert numbers, or NOWHERE for a dropped choice."""
    probs: Tensor
    """[T, k] weights, in at least fp32. Zero where dropped."""

    @classmethod
    def of(cls, output: tuple[Tensor, Tensor]) -> "Routing":
        """What a router returned, which a subclass or a hook may have replaced with a plain pair."""
        if isinstance(output, RouterOutput) and output.is_unchanged():
            return output.routing
        probs, routing_map = output
        chosen, experts = routing_map.to(torch.uint8).topk(max(int(routing_map.sum(-1).max()), 1))
        wide = probs.to(torch.promote_types(probs.dtype, torch.float32))
        return cls(torch.where(chosen.bool(), experts, NOWHERE), wide.gather(1, experts) * chosen)

    def as_map(self, num_experts: int) -> Tensor:
        """[T, E], True where a token goes."""
        return marks(self.experts, num_experts)

    def as_probs(self, num_experts: int) -> Tensor:
        """[T, E]."""
        dense = self.probs.new_zeros(len(self.probs), num_experts)
        return dense.scatter_add_(1, self.experts.clamp(min=0), self.probs)


class RouterOutput(tuple[Tensor, Tensor]):
    """Megatron's `(probs, routing_map)`, which also remembers the compact form it was made from."""

    routing: Routing
    _versions: list[int]

    @classmethod
    def make(cls, probs: Tensor, routing_map: Tensor, routing: Routing) -> "RouterOutput":
        output = cls((probs, routing_map))
        output.routing, output._versions = routing, output._current_versions()
        return output

    def is_unchanged(self) -> bool:
        return self._versions == self._current_versions()

    def _current_versions(self) -> list[int]:
        return [0 if tensor.is_inference() else tensor._version for tensor in self]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def marks(choices: Tensor, options: int) -> Tensor:
    """[T, k] numbers below `options`, or NOWHERE, as a boolean [T, options]."""
    table = torch.zeros(len(choices), options + 1, dtype=torch.bool, device=choices.device)
    return table.scatter_(1, choices + 1, True)[:, 1:].contiguous()
