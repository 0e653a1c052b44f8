"""Routing mathematics as pure functions. T tokens, E experts, k choices for each token."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._kernels._operator import operator
from megatron.core._kernels.linear import wide_linear
from megatron.core._kernels.router import Rule, route, weights_of
from megatron.core._kernels.sinkhorn import balance
from megatron.core._kernels.top_k import in_best_groups
from megatron.core._parallel import comm
from megatron.core._step import microbatches
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe._routing import Routing
from megatron.core.transformer.moe.router_replay import RouterReplay

__all__ = [
    "MoEAuxLossAutoScaler",
    "get_capacity",
    "get_default_pg_collection",
    "get_updated_expert_bias",
    "group_limited_topk",
    "router_gating_linear",
    "sinkhorn",
    "switch_load_balancing_loss_func",
    "topk_routing_with_score_function",
    "z_loss_func",
]


def get_default_pg_collection() -> ProcessGroupCollection:
    """Return the groups that `initialize_model_parallel` made."""
    return ProcessGroupCollection.use_mpu_process_groups()


def router_gating_linear(
    inp: Tensor, weight: Tensor, bias: Tensor | None, router_dtype: torch.dtype
) -> Tensor:
    """Compute a router's logits in `router_dtype`, and keep no wider copy of `inp` for backward."""
    return wide_linear(inp, weight, bias, router_dtype)


def topk_routing_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float | None = None,
    score_function: str = "softmax",
    expert_bias: Tensor | None = None,
    fused: bool = False,
    router_replay: RouterReplay | None = None,
    dense_output: bool = False,
    precomputed_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Turn `logits` [T, E] into weights and a boolean map, both [T, E], as a router does.

    With `dense_output` it returns the weights and the experts, both [T, k]. `precomputed_indices` are experts
    to take in place of the best. Softmax takes no `expert_bias`, and `fused` has no effect.
    """
    if score_function not in ("softmax", "sigmoid", "sqrtsoftplus"):
        raise UserError(
            f"There is no score function {score_function!r}; use softmax, sigmoid or sqrtsoftplus."
        )
    rule = Rule(topk, score_function, use_pre_softmax, scaling_factor or 1.0)
    if num_groups and group_topk:
        rule = rule._replace(groups=num_groups, chosen_groups=group_topk, scored_per_group=topk // group_topk)
    experts = precomputed_indices
    if experts is None and router_replay is not None:
        experts = router_replay.replayed_experts(logits, topk)
    if experts is None:
        bias = None if score_function == "softmax" else expert_bias
        experts, weights, _ = route(logits[:, None], bias, None, rule, [], "torch")
    else:
        weights = weights_of(logits.to(torch.promote_types(logits.dtype, torch.float32)), experts, rule)
    if router_replay is not None:
        router_replay.notice_choice(experts)
    routing = Routing(experts, weights.to(logits.dtype))
    if dense_output:
        return routing.probs, routing.experts
    return routing.as_probs(logits.shape[1]), routing.as_map(logits.shape[1])


def get_updated_expert_bias(
    tokens_per_expert: Tensor,
    expert_bias: Tensor,
    expert_bias_update_rate: float,
    tp_dp_cp_group: comm.Group = None,
) -> Tensor:
    """Return `expert_bias` [..., E], raised for the experts with fewer tokens than the mean, else lowered.

    `tokens_per_expert` is summed in place over the group, by default the ranks that see different tokens.
    """
    group = tp_dp_cp_group or get_default_pg_collection().tp_dp_cp
    return moved_bias(expert_bias, comm.all_reduce(tokens_per_expert, group), expert_bias_update_rate)


def moved_bias(bias: Tensor, counts: Tensor, rate: float) -> Tensor:
    direction = (counts.sum(-1, keepdim=True) - counts * counts.shape[-1]).sign()
    return bias + direction.float() * rate


def sinkhorn(cost: Tensor, tol: float = 1e-3, max_iters: int = 30) -> Tensor:
    """Rescale exp(`cost`) [T, E] so that rows sum to 1/T and columns to 1/E. No gradient.

    Stops once every column is within a factor of about 1 + `tol` of its share, or after `max_iters` rounds.
    """
    return balance(cost, tol, max_iters).scores.softmax(-1) / len(cost)


def switch_load_balancing_loss_func(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: Tensor | int,
    topk: int,
    num_experts: int,
    moe_aux_loss_coeff: float,
) -> Tensor:
    """Compute the Switch Transformer's loss, which is lowest when the experts' load is even.

    It is coeff x E x the sum over e of (mean probability of e) x (share of the choices that went to e).

    `probs` is [..., T, E] and `tokens_per_expert` [..., E]. Even load scores `moe_aux_loss_coeff`.
    """
    overlap = (probs.sum(-2) * tokens_per_expert).sum(-1)
    return overlap * (moe_aux_loss_coeff * num_experts / topk) / total_num_tokens**2


def z_loss_func(logits: Tensor, z_loss_coeff: float) -> Tensor:
    """Compute the loss that keeps a router's logits small: coeff x the mean of logsumexp(logits)^2."""
    return z_loss_coeff * logits.logsumexp(-1).square().mean()


def group_limited_topk(
    scores: Tensor,
    topk: int,
    num_tokens: int,
    num_experts: int,
    num_groups: int,
    group_topk: int,
    score_topk: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the top-k scores and experts, from each token's best `group_topk` groups.

    A group scores the sum of its best `score_topk` experts, by default `topk // group_topk`.
    """
    scores = scores.view(num_tokens, num_experts)
    return in_best_groups(scores, num_groups, group_topk, score_topk or topk // group_topk).topk(topk)


def get_capacity(
    num_tokens: int, num_experts: int, capacity_factor: float, min_capacity: int | None = None
) -> int:
    """Say how many tokens an expert keeps, where `num_tokens` counts every choice."""
    return max(math.ceil(num_tokens / num_experts * capacity_factor), min_capacity or 0)


class MoEAuxLossAutoScaler(torch.autograd.Function):
    """Attaches a loss to a tensor: `apply(output, aux_loss)` is `output`, whose backward minimises it too.

    Our schedules weigh the loss like the main one. A loop that calls `backward` itself, and scales its
    loss, gives the same scale to `set_loss_scale`. With a third argument, which has the shape of `aux_loss`,
    the loss is the sum of their product.
    """

    main_loss_backward_scale: ClassVar[Tensor | float] = 1.0
    has_a_scale: ClassVar[bool] = False

    @staticmethod
    def set_loss_scale(scale: Tensor | float) -> None:
        MoEAuxLossAutoScaler.main_loss_backward_scale = scale
        MoEAuxLossAutoScaler.has_a_scale = True

    @staticmethod
    def forward(ctx: Any, output: Tensor, aux_loss: Tensor, slopes: Tensor | None = None) -> Tensor:
        ctx.slopes = torch.ones_like(aux_loss) if slopes is None else slopes
        ctx.scale = microbatches.current().aux_loss_scale
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        if ctx.scale is None:
            return grad, _times_main_loss_scale(ctx.slopes, grad), None
        return grad, _times(ctx.slopes, ctx.scale), None


def require_a_scale_in_fp16(weights: Tensor, tokens: Tensor) -> None:
    """Refuse, in backward, an fp16 pass of which nobody has said how its loss is scaled."""
    kind = tokens.device.type
    is_cast = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    is_half = (torch.get_autocast_dtype(kind) if is_cast else tokens.dtype) == torch.float16
    if is_half and weights.requires_grad and microbatches.current().aux_loss_scale is None:
        weights.register_hook(_require_a_scale)


def _require_a_scale(_: Tensor) -> None:
    if not MoEAuxLossAutoScaler.has_a_scale:
        raise UserError(
            "In fp16 the routers' losses need the factor by which you scale your loss; call "
            "MoEAuxLossAutoScaler.set_loss_scale(scaler.get_scale()) before each backward, or give it 1."
        )


def _times(slopes: Tensor, scale: Tensor | float) -> Tensor:
    return slopes * (scale.reshape(()) if isinstance(scale, Tensor) else scale)


@operator(lambda slopes, _: torch.empty_like(slopes))
def _times_main_loss_scale(slopes: Tensor, grad: Tensor) -> Tensor:
    """As an operator, it reads the scale when it runs. Taking `grad` keeps it in backward."""
    return _times(slopes, MoEAuxLossAutoScaler.main_loss_backward_scale)
