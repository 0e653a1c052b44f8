"""The settings of experts and routers."""

from dataclasses import dataclass

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role
from megatron.core.transformer._features import has_capacity, has_experts, moe_layers, uses_sinkhorn
from megatron.core.transformer._layer_pattern import parse_layer_freq
from megatron.core.transformer._moe_features import QUANTILES, balanced_choice, uses_quantiles
from megatron.core.transformer._settings.moe_rules import AUX_LOSS_NAMES, RULES


@dataclass(kw_only=True)
class MoESettings(Config):
    """Model: experts and routing."""

    num_moe_experts: int | None = option(
        None,
        "Experts in each MoE layer. Unset or 0: a dense model.",
        role=Role.SHAPE,
        flags=("--num-experts",),
        min=0,
        max=2**20,
    )
    moe_ffn_hidden_size: int = option(
        None,
        "Expert width. Default: the MLP width.",
        role=Role.SHAPE,
        when=has_experts,
        min=1,
        max=2**22,
        derive=lambda c: c.ffn_hidden_size if c.num_moe_experts else None,
    )
    moe_latent_size: int | None = option(
        None,
        "Project tokens to this width for the routed experts, and their result back.",
        role=Role.SHAPE,
        when=has_experts,
        min=1,
        max=2**18,
    )
    moe_layer_freq: int | list[int] = option(
        1,
        "N: every Nth layer from the first is MoE. Or a 0/1 list such as [0]*3+[1]*58.",
        role=Role.SHAPE,
        when=has_experts,
        effect=moe_layers,
        parse=parse_layer_freq,
    )
    moe_shared_expert_intermediate_size: int | None = option(
        None, "Width of an MLP that sees every token.", role=Role.SHAPE, when=has_experts, min=1, max=2**22
    )
    moe_shared_expert_gate: bool = option(
        False,
        "Scale the shared expert's output by a learned sigmoid gate.",
        role=Role.SHAPE,
        when=has_experts,
    )
    moe_router_class: str | None = option(
        None,
        "MODULE:CLASS of a subclass of TopKRouter. Modules are found in the working folder too.",
        role=Role.BEHAVIOUR,
        when=has_experts,
        names_code=True,
    )
    moe_router_topk: int = option(
        2, "Experts each token is sent to.", role=Role.BEHAVIOUR, when=has_experts, min=1
    )
    moe_router_score_function: str = option(
        "softmax",
        "How logits become weights.",
        role=Role.BEHAVIOUR,
        when=has_experts,
        choices=("softmax", "sigmoid", "sqrtsoftplus"),
    )
    moe_router_pre_softmax: bool = option(
        False,
        "Take the softmax over all experts and do not renormalise.",
        role=Role.BEHAVIOUR,
        when=has_experts,
    )
    moe_router_topk_scaling_factor: float | None = option(
        None, "Multiplies the routing weights.", role=Role.BEHAVIOUR, when=has_experts, above=0
    )
    moe_router_num_groups: int | None = option(
        None, "Groups of experts, for group-limited routing.", role=Role.BEHAVIOUR, when=has_experts, min=1
    )
    moe_router_group_topk: int | None = option(
        None, "Groups whose experts a token may choose.", role=Role.BEHAVIOUR, when=has_experts, min=1
    )
    moe_router_group_score_topk: int | None = option(
        None,
        "A group's score sums its best N experts. Default: top-k / --moe-router-group-topk.",
        role=Role.BEHAVIOUR,
        when=lambda c: c.num_moe_experts and c.moe_router_group_topk,
        min=1,
    )
    moe_router_dtype: str | None = option(
        None,
        "Precision of the router's logits.",
        role=Role.PRECISION,
        when=has_experts,
        inherited=True,
        choices=("fp32", "fp64"),
    )
    moe_input_jitter_eps: float | None = option(
        None, "Multiply the router's input by U(1-eps, 1+eps).", role=Role.OBJECTIVE, when=has_experts, min=0
    )
    moe_router_load_balancing_type: str | list[str] = option(
        "aux_loss",
        "How load is balanced; several losses may be given.",
        role=Role.BEHAVIOUR,
        inherited=True,
        when=has_experts,
        effect=balanced_choice,
        choices=(*AUX_LOSS_NAMES, "sinkhorn", QUANTILES, "none"),
    )
    moe_aux_loss_coeff: float | list[float] = option(
        0.0,
        "Weight of each balancing loss. A new run that names no way of balancing gets 0.01.",
        role=Role.OBJECTIVE,
        when=has_experts,
        inherited=True,
        min=0,
    )
    moe_z_loss_coeff: float | None = option(
        None, "Weight of the router z-loss.", role=Role.OBJECTIVE, when=has_experts, min=0
    )
    moe_router_enable_expert_bias: bool = option(
        False, "Balance by a bias on the scores that select experts.", role=Role.SHAPE, when=has_experts
    )
    moe_router_bias_update_rate: float = option(
        1e-3,
        "How far the expert bias moves each step.",
        role=Role.OBJECTIVE,
        when=lambda c: c.num_moe_experts and c.moe_router_enable_expert_bias,
        min=0,
    )
    moe_router_quantile_balancing_ema: float = option(
        0.0,
        "The share of its thresholds that quantile balancing keeps at each step.",
        role=Role.OBJECTIVE,
        when=lambda c: c.num_moe_experts and uses_quantiles(c),
        min=0,
        max=1,
    )
    moe_sinkhorn_tol: float = option(
        1e-3,
        "Sinkhorn stops once no expert's log-scale moves this much.",
        role=Role.OBJECTIVE,
        when=lambda c: c.num_moe_experts and uses_sinkhorn(c),
        min=0,
    )
    moe_sinkhorn_max_iters: int = option(
        30,
        "Sinkhorn stops after this many rounds.",
        role=Role.OBJECTIVE,
        when=lambda c: c.num_moe_experts and uses_sinkhorn(c),
        min=1,
        max=10**6,
    )
    moe_router_force_load_balancing: bool = option(
        False,
        "For benchmarks: route by random logits.",
        role=Role.BEHAVIOUR,
        inherited=True,
        when=has_experts,
    )
    moe_enable_routing_replay: bool = option(
        False,
        "Give each router a RouterReplay, through which your code records and replays its experts.",
        role=Role.OPERATION,
        when=has_experts,
    )
    moe_expert_capacity_factor: float | None = option(
        None,
        "Drop an expert's tokens beyond this multiple of the mean load. Unset or negative: dropless.",
        role=Role.BEHAVIOUR,
        inherited=True,
        when=has_experts,
    )
    moe_token_drop_policy: str = option(
        "probs",
        "Which tokens an expert keeps.",
        role=Role.BEHAVIOUR,
        inherited=True,
        when=lambda c: c.num_moe_experts and has_capacity(c),
        choices=("probs", "position"),
    )
    moe_pad_expert_input_to_capacity: bool = option(
        False,
        "Fill the routing map to capacity with zero-weight tokens. The experts skip them.",
        role=Role.OBJECTIVE,
        when=has_experts,
    )
    moe_token_dispatcher_type: str = option(
        "allgather",
        "How tokens reach their experts; flex tries DeepEP. Across nodes the default becomes alltoall.",
        role=Role.SPEED,
        choices=("allgather", "alltoall", "flex"),
    )
    moe_num_replica_experts: int = option(
        0,
        "Spare slots on each expert-parallel rank, in each layer, for copies of the busiest experts.",
        role=Role.SPEED,
        min=0,
        max=2**20,
    )
    moe_replica_price: int | None = option(
        None,
        "Tokens a step that a copy must take off the busiest rank. Default: by the device and its links.",
        role=Role.SPEED,
        min=0,
    )
    moe_token_dropping: bool = option(
        False, "Use --moe-expert-capacity-factor.", role=Role.OBJECTIVE, unsupported=True
    )

    _rules = RULES
