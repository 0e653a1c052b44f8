"""Compact choices from any router: ours, ours with hooks, or a class of the user's own."""

import torch
from torch import Tensor, nn

from megatron.core._base import phases
from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core.transformer.moe._routing import DensePair, Routing
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_config import TransformerConfig

_UNPATCHED_FORWARD, _UNPATCHED_ROUTING = TopKRouter.forward, TopKRouter.routing


def route_with(
    router: nn.Module, hidden: Tensor, padding: Tensor | None, config: TransformerConfig, group: comm.Group
) -> Routing:
    """Megatron's dense pair is made only if somebody's code may look at it or change it.

    The ranks of `group` exchange their choices, so they all need the same number of slots for a token.
    """
    inputs = (hidden,) if padding is None else (hidden, padding)
    if _is_unobserved(router):
        return router(*inputs, compact=True)
    pair, topk = router(*inputs), config.moe_router_topk
    original = pair.original() if isinstance(pair, DensePair) else None
    probs, is_chosen = pair[0], pair[1].bool()
    if config.moe_pad_expert_input_to_capacity:
        is_chosen = is_chosen & (probs != 0)
    slots = topk if original is not None else max(topk, _most_choices(is_chosen))
    if comm.size(group) > 1:
        slots = _agreed_slots(router, slots, topk, group, hidden.device)
    if original is not None and slots == topk:
        return original
    return Routing.from_dense(probs, is_chosen, slots)


def _is_unobserved(router: nn.Module) -> bool:
    """Whether nothing but our own code stands between the router's choices and its caller."""
    if not isinstance(router, TopKRouter) or "forward" in vars(router) or "routing" in vars(router):
        return False
    if type(router).forward is not _UNPATCHED_FORWARD or type(router).routing is not _UNPATCHED_ROUTING:
        return False
    has_hooks = router._forward_hooks or router._backward_hooks or router._backward_pre_hooks
    return not has_hooks and not nn.modules.module._global_forward_hooks


def _most_choices(is_chosen: Tensor) -> int:
    return int(is_chosen.sum(1).max()) if is_chosen.shape[0] else 0


def _agreed_slots(router: nn.Module, needed: int, topk: int, group: comm.Group, device: torch.device) -> int:
    """All ranks have the same class. Hooks may be set on one alone, so they can make no collective."""
    methods = (getattr(type(router), name, None) for name in ("forward", "routing"))
    if tuple(methods) != (TopKRouter.forward, TopKRouter.routing):
        with phases.phase("dispatch"):
            return int(comm.all_reduce(torch.full((1,), needed, device=device), group, "max"))
    if needed > topk:
        raise UserError(
            f"A hook on the router sent a token to {needed} experts, but with experts on several ranks it "
            f"can choose at most --moe-router-topk {topk}. Raise that, or override `routing` in a subclass."
        )
    return topk
