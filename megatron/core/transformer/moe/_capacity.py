"""Token dropping that does not depend on how the micro-batch is split over ranks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from megatron.core._parallel import comm
from megatron.core.transformer.moe._routing import NOWHERE, Routing


def drop_beyond_capacity(
    routing: Routing,
    token_numbers: Tensor,
    padding: Tensor,
    num_experts: int,
    factor: float,
    policy: str,
    group: comm.Group,
) -> Routing:
    """Let each expert keep ceil(T k / E x factor) of the tokens of all ranks in `group`.

    It prefers higher weights, or with the "position" policy no one; ties go to the lower token number.
    Padding does not count towards T and gets only the places that are left.
    """
    experts, probs, numbers, is_padding = (
        comm.all_gather(x, group)
        for x in (routing.experts, routing.probs.detach(), token_numbers, padding.long())
    )
    topk = experts.shape[1]
    merit = probs if policy == "probs" else torch.zeros_like(probs)
    merit = merit.masked_fill(is_padding[:, None] > 0, -math.inf)
    order = numbers.repeat_interleave(topk).argsort(stable=True)
    order = order[merit.flatten()[order].argsort(descending=True, stable=True)]
    queues, by_expert = experts.flatten()[order].sort(stable=True)
    place_in_queue = torch.arange(len(queues), device=queues.device) - torch.searchsorted(queues, queues)
    capacity = ((1 - is_padding).sum().double() * topk / num_experts * factor).ceil()
    kept = torch.empty_like(queues, dtype=torch.bool).scatter_(0, order[by_expert], place_in_queue < capacity)
    kept = kept.view(-1, *routing.experts.shape)[comm.rank(group)]
    return Routing(torch.where(kept, routing.experts, NOWHERE), routing.probs * kept)


def fill_to_capacity(routing_map: Tensor, capacity: int) -> Tensor:
    """Give each expert the earliest other tokens, until it has `capacity`."""
    room = capacity - routing_map.sum(0)
    return routing_map | ((~routing_map).cumsum(0) <= room)


@contextmanager
def dropless(model: Sequence[nn.Module]) -> Iterator[None]:
    """Lift the capacity of the model's chunks, so that no token's result depends on the rest of its batch."""
    configs = (getattr(module, "config", None) for chunk in model for module in chunk.modules())
    lifted: list[tuple[Any, float]] = []
    for config in filter(None, configs):
        if (factor := getattr(config, "moe_expert_capacity_factor", None)) is not None:
            lifted.append((config, factor))
            config.moe_expert_capacity_factor = None
    try:
        yield
    finally:
        for config, factor in lifted:
            config.moe_expert_capacity_factor = factor
