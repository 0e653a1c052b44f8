"""Compact choices from any router: ours, ours with hooks, or a class of the user's own."""

import torch
from torch import Tensor, nn

from megatron.core._base import phases
from megatron.core._base.errors import UserError
from megatron.core._kernels.router import Z_LOSS
from megatron.core._parallel import comm
from megatron.core.transformer._moe_features import balanced_choice
from megatron.core.transformer.moe._router_losses import loss_coefficients
from megatron.core.transformer.moe._routing import DensePair, Routing
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_config import TransformerConfig

_UNPATCHED_FORWARD, _UNPATCHED_ROUTING = TopKRouter.forward, TopKRouter.routing


def route_with(
    router: nn.Module, hidden: Tensor, padding: Tensor | None, config: TransformerConfig, group: comm.Group
) -> Routing:
    """Route `hidden` [s, b, h]. Megatron's dense pair is made only if somebody's code may see or change it.

    The ranks of `group` exchange their choices, so they all need the same number of slots for a token.
    """
    if _is_unobserved(router):
        if padding is None:
            return router(hidden, compact=True)
        return router(hidden, padding, compact=True)
    if not isinstance(router, TopKRouter):
        if not any(isinstance(part, TopKRouter) for part in router.modules()):
            _refuse_bypassed_flags(router, config)
        return _through_dense_pair(router, hidden, padding, config, group)
    with router.routing_pass(hidden, padding) as current:
        routing = _through_dense_pair(router, hidden, padding, config, group)
        if not current.is_balanced:
            _refuse_bypassed_flags(router, config)
        return Routing(routing.experts, router.with_added_losses(routing.probs, current))


def _refuse_bypassed_flags(router: nn.Module, config: TransformerConfig) -> None:
    """Raise if the config asks for anything that only `TopKRouter.routing` does."""
    if config.moe_enable_routing_replay:
        raise UserError(
            f"{type(router).__name__} bypasses --moe-enable-routing-replay, as it never calls "
            "TopKRouter.routing. Override choose(logits) instead, call super().routing, or drop the flag."
        )
    kind = balanced_choice(config)
    is_set = {
        "--moe-aux-loss-coeff": bool(loss_coefficients(config).keys() - {Z_LOSS}),
        "--moe-z-loss-coeff": bool(config.moe_z_loss_coeff),
        f"--moe-router-load-balancing-type {kind}": kind is not None,
        "--moe-router-enable-expert-bias": config.moe_router_enable_expert_bias,
        "--moe-expert-capacity-factor": config.moe_expert_capacity_factor is not None,
    }
    bypassed = [flag for flag, value in is_set.items() if value]
    if bypassed and router.training:
        raise UserError(
            f"{type(router).__name__} bypasses {', '.join(bypassed)}, as it never calls TopKRouter.routing. "
            "Override choose(logits) instead, call super().routing, or drop those flags; "
            "--moe-aux-loss-coeff 0 turns the default balancing off."
        )


def _through_dense_pair(
    router: nn.Module, hidden: Tensor, padding: Tensor | None, config: TransformerConfig, group: comm.Group
) -> Routing:
    pair = router(hidden) if padding is None else router(hidden, padding)
    topk = config.moe_router_topk
    original = pair.original() if isinstance(pair, DensePair) else None
    if original is None and type(router) is TopKRouter and not torch.compiler.is_compiling():
        router.is_rerouted = True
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
    """Say whether nothing but our own code stands between the router's choices and its caller."""
    if not isinstance(router, TopKRouter) or "forward" in vars(router) or "routing" in vars(router):
        return False
    if type(router).forward is not _UNPATCHED_FORWARD or type(router).routing is not _UNPATCHED_ROUTING:
        return False
    has_hooks = router._forward_hooks or router._backward_hooks or router._backward_pre_hooks
    return not has_hooks and not nn.modules.module._global_forward_hooks


def _most_choices(is_chosen: Tensor) -> int:
    return int(is_chosen.sum(1).max()) if is_chosen.shape[0] else 0


def _agreed_slots(router: nn.Module, needed: int, topk: int, group: comm.Group, device: torch.device) -> int:
    """Agree on the slots for a token. A hook may be set on one rank alone, so it can make no collective."""
    keeps_forward = type(router).forward is TopKRouter.forward
    keeps_routing = getattr(type(router), "routing", None) is TopKRouter.routing
    if not (keeps_forward and keeps_routing):
        with phases.phase("dispatch"):
            return int(comm.all_reduce(torch.full((1,), needed, device=device), group, "max"))
    if needed > topk:
        raise UserError(
            f"A hook on the router sent a token to {needed} experts, but with experts on several ranks it "
            f"can choose at most --moe-router-topk {topk}. Raise that, or override `routing` in a subclass."
        )
    return topk
