"""What a config asks of each kind of kernel, at this rank's sizes.

A module makes its `KernelChoice` from one of these requests. The trainer proves all of a model's ahead.
"""

from collections.abc import Iterator

from megatron.core import parallel_state
from megatron.core._base import hardware
from megatron.core._kernels._adapters.fp8 import size_multiple
from megatron.core._kernels._proof.attention import AttentionCase
from megatron.core._kernels._proof.choice import KernelChoice, Request, decide_here
from megatron.core._kernels._proof.delta_rule import DeltaRuleCase
from megatron.core._kernels._proof.experts import ExpertsCase
from megatron.core._kernels._proof.loss import LossCase
from megatron.core._kernels._proof.padded_experts import PaddedExpertsCase
from megatron.core._kernels._proof.routing import DispatchCase, RouterCase
from megatron.core._kernels._proof.rows import ActivationCase, DropoutCase, NormCase, RopeCase, SinkhornCase
from megatron.core._kernels.dispatch import ExpertRanks
from megatron.core._kernels.router import Rule
from megatron.core._parallel import comm
from megatron.core.transformer._features import linear_layers, uses_sinkhorn
from megatron.core.transformer._moe_features import expert_channels, spare_slots, uses_quantiles
from megatron.core.transformer._settings.attention import watches_logits, window_of
from megatron.core.transformer.transformer_config import TransformerConfig


def choose(config: TransformerConfig, request: Request) -> KernelChoice:
    """Choose the kernel of a module that is being built."""
    return KernelChoice(request.case, request.asked, hardware.for_new_weights(config.use_cpu_initialization))


def prove_together(config: TransformerConfig, padded_vocabulary: int) -> None:
    """Prove a model's kernels before it is built on a GPU, so that one child process serves them all."""
    device = hardware.for_new_weights(config.use_cpu_initialization)
    if device.type == "cuda":
        decide_here(of_model(config, padded_vocabulary), hardware.with_index(device))


def of_model(config: TransformerConfig, padded_vocabulary: int) -> list[Request]:
    """List the requests of a `GPTModel` on any pipeline stage, each once."""
    return list(dict.fromkeys(_requests(config, padded_vocabulary)))


def _requests(config: TransformerConfig, padded_vocabulary: int) -> Iterator[Request]:
    tp, pattern = config.tensor_model_parallel_size, config.moe_layer_pattern
    if any(pattern):
        local_experts = (config.num_moe_experts or 0) // config.expert_model_parallel_size
        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        yield experts(config, local_experts, width)
        if spare_slots(config):
            yield experts(config, spare_slots(config), width)
        if uses_sinkhorn(config):
            yield sinkhorn(config)
        elif not uses_quantiles(config):
            yield router(config)
        owners, sharers = config.expert_model_parallel_size, config.expert_tensor_parallel_size
        if owners * sharers > 1 and not gathers_tokens(config):
            ranks = ExpertRanks(local_experts + spare_slots(config), owners, sharers)
            yield dispatch(config, ranks, comm.size(parallel_state.default_groups().ep_in_node))
        if config.moe_shared_expert_intermediate_size:
            yield activation(config, config.moe_shared_expert_intermediate_size // tp)
    if not all(pattern):
        yield activation(config, config.ffn_hidden_size // tp)
    for layer_number in range(1, config.num_layers + 1):
        yield attention(config, tp, config.context_parallel_size, layer_number)
    for width in (config.hidden_size, *config.heads.norm_widths):
        yield norm(config, width)
    if any(linear_layers(config)):
        yield linear_attention(config, tp, config.context_parallel_size)
        yield norm(config.with_plain_rms_norms(), config.linear_value_head_dim)
    yield rope(config, tp)
    if config.hidden_dropout:
        yield dropout(config)
    yield loss(config, padded_vocabulary // tp)


def experts(config: TransformerConfig, local_experts: int, ffn: int) -> Request:
    case = ExpertsCase(
        dtype=config.params_dtype,
        experts=local_experts,
        hidden=expert_channels(config),
        ffn=ffn,
        topk=config.moe_router_topk,
        bias=config.add_bias_linear,
        **ExpertsCase.fields_for(config.mlp_activation),
    )
    if not config.fp8:
        return Request(case, config.moe_kernel)
    # As in 16 bits, --moe-kernel transformer_engine has torch's operations between its products.
    steps = "auto" if config.moe_kernel == "auto" else "torch"
    return Request(PaddedExpertsCase(**vars(case), multiple=size_multiple(config.fp8_recipe)), steps)


def routing_rule(config: TransformerConfig) -> Rule:
    topk, groups, chosen = config.moe_router_topk, config.moe_router_num_groups, config.moe_router_group_topk
    factor = float(config.moe_router_topk_scaling_factor or 1)
    score, pre_softmax = config.moe_router_score_function, config.moe_router_pre_softmax
    if not groups or not chosen:
        return Rule(topk, score, pre_softmax, factor)
    scored = config.moe_router_group_score_topk or topk // chosen
    return Rule(topk, score, pre_softmax, factor, groups, chosen, scored)


def router(config: TransformerConfig) -> Request:
    case = RouterCase(
        dtype=config.params_dtype,
        router_dtype=config.moe_router_dtype,
        experts=config.num_moe_experts or 0,
        has_bias=config.moe_router_enable_expert_bias,
        **routing_rule(config)._asdict(),
    )
    return Request(case, config.router_kernel)


def gathers_tokens(config: TransformerConfig) -> bool:
    """Say whether the dispatcher is the all-gather, which needs no kernel."""
    return config.moe_token_dispatcher_type == "allgather" and not config.variable_seq_lengths


def dispatch(config: TransformerConfig, ranks: ExpertRanks, ranks_per_node: int) -> Request:
    case = DispatchCase(
        dtype=config.params_dtype,
        router_dtype=config.moe_router_dtype,
        topk=config.moe_router_topk,
        hidden=expert_channels(config),
        local_experts=ranks.local_experts,
        owners=ranks.owners,
        sharers=ranks.sharers,
        ranks_per_node=ranks_per_node if config.moe_one_copy_per_node else 1,
    )
    return Request(case, config.router_kernel)


def sinkhorn(config: TransformerConfig) -> Request:
    is_fp64 = config.moe_router_dtype == "fp64"
    case = SinkhornCase(dtype=config.params_dtype, experts=config.num_moe_experts or 0, fp64_logits=is_fp64)
    return Request(case, config.router_kernel)


def activation(config: TransformerConfig, ffn: int) -> Request:
    case = ActivationCase(
        dtype=config.params_dtype, ffn=ffn, **ActivationCase.fields_for(config.mlp_activation)
    )
    return Request(case, config.activation_kernel)


def attention(config: TransformerConfig, tp: int, cp: int, layer_number: int = 1) -> Request:
    left, _ = window_of(config, layer_number)
    case = AttentionCase(
        dtype=config.params_dtype,
        heads=config.num_attention_heads // tp,
        groups=max(config.heads.groups // tp, 1),
        key_size=config.heads.key_size,
        value_size=config.heads.value_size,
        window=left,
        context_ranks=cp,
        dropout=config.attention_dropout,
        deterministic=config.deterministic_mode,
        has_sinks=config.softmax_type != "vanilla",
        notes_largest=watches_logits(config),
    )
    return Request(case, config.attention_kernel)


def linear_attention(config: TransformerConfig, tp: int, cp: int) -> Request:
    case = DeltaRuleCase(
        dtype=config.params_dtype,
        key_heads=config.linear_num_key_heads // (tp * cp),
        value_heads=config.linear_num_value_heads // (tp * cp),
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        context_ranks=cp,
    )
    return Request(case, config.linear_attention_kernel)


def norm(config: TransformerConfig, width: int) -> Request:
    case = NormCase(
        dtype=config.params_dtype,
        width=width,
        has_bias=config.normalization == "LayerNorm",
        zero_centered=config.layernorm_zero_centered_gamma,
        fp32_input=config.fp32_residual_connection,
    )
    return Request(case, config.norm_kernel)


def rope(config: TransformerConfig, tp: int) -> Request:
    case = RopeCase(
        dtype=config.params_dtype,
        heads=config.num_attention_heads // tp,
        key_heads=max(config.heads.rotated_keys // tp, 1),
        channels=config.heads.rotated_size,
        interleaved=config.heads.interleaved,
    )
    return Request(case, config.rope_kernel)


def dropout(config: TransformerConfig) -> Request:
    return Request(DropoutCase(dtype=config.params_dtype, width=config.hidden_size), config.dropout_kernel)


def loss(config: TransformerConfig, rows: int) -> Request:
    return Request(
        LossCase(dtype=config.params_dtype, hidden=config.hidden_size, rows=rows), config.loss_kernel
    )
