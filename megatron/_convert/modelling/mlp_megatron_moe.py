"""The dense MLP, and the mixture of experts with its router."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .common_megatron_moe import widened
from .configuration_megatron_moe import MegatronMoeConfig


class MLP(nn.Module):
    """If gated, `linear_fc1` is the gate's rows over the others."""

    def __init__(self, config: MegatronMoeConfig, width: int, latent_size: int | None = None) -> None:
        super().__init__()
        self.config = c = config
        self.is_gated, token_width = c.swiglu or c.quick_geglu, latent_size or c.hidden_size
        self.linear_fc1 = nn.Linear(token_width, 2 * width if self.is_gated else width, c.add_bias_linear)
        self.linear_fc2 = nn.Linear(width, token_width, c.add_bias_linear)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_fc2(self.activate(self.linear_fc1(x)))

    def activate(self, x: Tensor) -> Tensor:
        c = self.config
        if self.is_gated:
            gate, up = x.chunk(2, -1)
            if limit := c.activation_func_clamp_value:
                gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            gate = F.silu(gate) if c.swiglu else gate * torch.sigmoid(1.702 * gate)
            return gate * (up + c.glu_linear_offset)
        if c.squared_relu:
            return F.relu(x).square()
        return F.gelu(x, approximate="tanh" if c.bias_gelu_fusion and c.add_bias_linear else "none")


class SharedExpert(MLP):
    def __init__(self, config: MegatronMoeConfig) -> None:
        super().__init__(config, config.moe_shared_expert_intermediate_size)
        has_gate = config.moe_shared_expert_gate
        self.gate_weight = nn.Parameter(torch.zeros(1, config.hidden_size)) if has_gate else None

    def forward(self, x: Tensor) -> Tensor:
        output = super().forward(x)
        return output if self.gate_weight is None else output * F.linear(x, self.gate_weight).sigmoid()


_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits).clamp(min=1e-30).sqrt(),
}
_ROUTER_DTYPES = {"fp32": torch.float32, "fp64": torch.float64}


class Router(nn.Module):
    expert_bias: Tensor | None
    sinkhorn_offsets: Tensor | None
    qb_beta: Tensor | None

    def __init__(self, config: MegatronMoeConfig) -> None:
        super().__init__()
        self.config = c = config
        self.weight = nn.Parameter(0.02 * torch.randn(c.num_moe_experts, c.hidden_size))
        self.bias = nn.Parameter(torch.zeros(c.num_moe_experts)) if c.add_bias_linear else None
        zeros = partial(torch.zeros, c.num_moe_experts, dtype=torch.float32)
        balancing = c.moe_router_load_balancing_type
        self.register_buffer("expert_bias", zeros() if c.moe_router_enable_expert_bias else None)
        self.register_buffer("sinkhorn_offsets", zeros() if "sinkhorn" in balancing else None)
        self.register_buffer("qb_beta", zeros() if "quantile_balancing" in balancing else None)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """[T, h] to each token's experts and their weights, both [T, k]."""
        c, topk = self.config, self.config.moe_router_topk
        dtype = _ROUTER_DTYPES[c.moe_router_dtype] if c.moe_router_dtype else tokens.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        logits = widened(F.linear(tokens.to(dtype), self.weight.to(dtype), bias))
        if self.sinkhorn_offsets is not None:
            experts = (logits + self.sinkhorn_offsets).topk(topk).indices
            return experts, _SCORES["sigmoid" if topk == 1 else "softmax"](logits).gather(1, experts)
        is_softmax = c.moe_router_score_function == "softmax"
        is_softmax_of_chosen = is_softmax and not c.moe_router_pre_softmax
        scores = logits if is_softmax_of_chosen else _SCORES[c.moe_router_score_function](logits)
        if self.qb_beta is not None:
            experts = (logits - self.qb_beta).topk(topk).indices
        else:
            experts = self.best(scores if self.expert_bias is None else scores + self.expert_bias)
        weights = scores.gather(1, experts)
        if is_softmax_of_chosen:
            weights = weights.softmax(-1)
        elif not is_softmax and topk > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return experts, weights * (c.moe_router_topk_scaling_factor or 1)

    def best(self, scores: Tensor) -> Tensor:
        """Choose the top k within the best groups. A group scores the sum of its best few experts."""
        c = self.config
        if c.moe_router_num_groups and c.moe_router_group_topk:
            grouped = scores.unflatten(1, (c.moe_router_num_groups, -1))
            scored = c.moe_router_group_score_topk or c.moe_router_topk // c.moe_router_group_topk
            chosen = grouped.topk(scored).values.sum(-1).topk(c.moe_router_group_topk).indices
            is_out = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, chosen, False)
            scores = grouped.masked_fill(is_out[..., None], -math.inf).flatten(1)
        return scores.topk(c.moe_router_topk).indices


class MoE(nn.Module):
    def __init__(self, config: MegatronMoeConfig) -> None:
        super().__init__()
        c = config
        self.router = Router(c)
        self.fc1_latent_proj: nn.Module = nn.Identity()
        self.fc2_latent_proj: nn.Module = nn.Identity()
        if latent := c.moe_latent_size:
            self.fc1_latent_proj = nn.Linear(c.hidden_size, latent, c.add_bias_linear)
            self.fc2_latent_proj = nn.Linear(latent, c.hidden_size, c.add_bias_linear)
        self.experts = nn.ModuleList(MLP(c, c.moe_ffn_hidden_size, latent) for _ in range(c.num_moe_experts))
        self.shared_experts = SharedExpert(c) if c.moe_shared_expert_intermediate_size else None

    def forward(self, x: Tensor) -> Tensor:
        experts, weights = self.router(x.flatten(0, 1))
        tokens = self.fc1_latent_proj(x.flatten(0, 1))
        mixed = torch.zeros_like(tokens, dtype=weights.dtype)
        # In training idle experts run too, as data parallelism expects a gradient for each.
        for expert in range(len(self.experts)) if self.training else experts.unique().tolist():
            rows, ranks = torch.where(experts == expert)
            mixed.index_add_(0, rows, self.experts[expert](tokens[rows]) * weights[rows, ranks, None])
        output = self.fc2_latent_proj(mixed.to(x.dtype)).view(x.shape)
        return output if self.shared_experts is None else output + self.shared_experts(x)
