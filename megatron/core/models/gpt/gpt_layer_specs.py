"""Specs of GPT layers. There is one implementation: Transformer Engine's spec changes only the names."""

from typing import Any

from megatron.core._base.errors import UserError
from megatron.core._parallel.pipeline_stages import layers_per_stage
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import (
    ModuleSpec,
    TransformerConfig,
    TransformerLayer,
    TransformerLayerSubmodules,
)
from megatron.core.transformer._features import linear_layers
from megatron.core.transformer._norm import Norm
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.multi_latent_attention import MLASelfAttention, MLASelfAttentionSubmodules
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlockSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset, stage_number

__all__ = [
    "get_gpt_decoder_block_spec",
    "get_gpt_decoder_layer_specs",
    "get_gpt_layer_local_spec",
    "get_gpt_layer_local_submodules",
    "get_gpt_layer_with_transformer_engine_spec",
    "get_gpt_layer_with_transformer_engine_submodules",
    "get_gpt_mtp_block_spec",
]

_CHOICES_OF_KERNEL = (
    "kitchen_attention_backend",
    "mla_down_proj_fusion",
    "moe_use_legacy_grouped_gemm",
    "use_grouped_gemm_for_dense_mlp",
    "use_te_activation_func",
)
"""Keywords of Megatron's layer specs that have no effect. Its others must be off."""


def get_gpt_layer_local_spec(
    num_experts: int | None = None,
    moe_grouped_gemm: bool = False,
    qk_layernorm: bool = False,
    multi_latent_attention: bool = False,
    normalization: str | None = None,
    *,
    qk_l2_norm: bool = False,
    **others: Any,
) -> ModuleSpec:
    """Return the spec of one layer: MoE if `num_experts` is given, else dense.

    Sizes and the kind of norm are the config's.
    """
    if qk_l2_norm:
        raise UserError("qk_l2_norm is not supported; use qk_layernorm.")
    if asked := [name for name, value in others.items() if value and name not in _CHOICES_OF_KERNEL]:
        raise UserError(f"A layer's spec does not support {', '.join(asked)}; leave that out.")
    mlp, parts = (MoELayer, MoESubmodules()) if num_experts else (MLP, MLPSubmodules())
    layer = TransformerLayerSubmodules(
        input_layernorm=Norm,
        self_attention=_attention_spec(multi_latent_attention, qk_layernorm),
        pre_mlp_layernorm=Norm,
        mlp=ModuleSpec(mlp, submodules=parts),
    )
    return ModuleSpec(TransformerLayer, submodules=layer)


def _attention_spec(is_latent: bool, is_normed: bool) -> ModuleSpec:
    causal = {"attn_mask_type": AttnMaskType.causal}
    if is_latent:
        latent_norm = Norm if is_normed else None
        latent = MLASelfAttentionSubmodules(q_layernorm=latent_norm, kv_layernorm=latent_norm)
        return ModuleSpec(MLASelfAttention, causal, latent)
    norm = ModuleSpec(Norm, {"per_head": True}) if is_normed else None
    parts = SelfAttentionSubmodules(ColumnParallelLinear, DotProductAttention, RowParallelLinear, norm, norm)
    return ModuleSpec(SelfAttention, causal, parts)


def linear_attention_spec() -> ModuleSpec:
    return ModuleSpec(GatedDeltaNet, submodules=GatedDeltaNetSubmodules())


def get_gpt_layer_with_transformer_engine_spec(
    num_experts: int | None = None,
    moe_grouped_gemm: bool = False,
    qk_layernorm: bool = False,
    multi_latent_attention: bool = False,
    normalization: str | None = None,
    *,
    qk_l2_norm: bool = False,
    **others: Any,
) -> ModuleSpec:
    """Return the spec of `get_gpt_layer_local_spec`, with Transformer Engine's names for the parameters."""
    layer = get_gpt_layer_local_spec(
        num_experts, moe_grouped_gemm, qk_layernorm, multi_latent_attention, qk_l2_norm=qk_l2_norm, **others
    )
    layer.submodules.norms_in_linears = True
    if num_experts:
        layer.submodules.mlp.submodules.expert_names = "grouped" if moe_grouped_gemm else "sequential"
    return layer


def get_gpt_layer_local_submodules(*args: Any, **kwargs: Any) -> TransformerLayerSubmodules:
    """Return the parts of `get_gpt_layer_local_spec` for the same arguments."""
    return get_gpt_layer_local_spec(*args, **kwargs).submodules


def get_gpt_layer_with_transformer_engine_submodules(*args: Any, **kwargs: Any) -> TransformerLayerSubmodules:
    """Return the parts of `get_gpt_layer_with_transformer_engine_spec` for the same arguments."""
    return get_gpt_layer_with_transformer_engine_spec(*args, **kwargs).submodules


def get_gpt_decoder_block_spec(
    config: TransformerConfig,
    use_transformer_engine: bool = False,
    normalization: str | None = None,
    qk_l2_norm: bool = False,
    vp_stage: int | None = None,
    pp_rank: int | None = None,
) -> TransformerBlockSubmodules:
    """Return the specs of this stage's layers, as `moe_layer_freq` and `linear_attention_freq` say."""
    first = get_transformer_layer_offset(config, vp_stage, pp_rank)
    layers = get_gpt_decoder_layer_specs(config, use_transformer_engine, qk_l2_norm=qk_l2_norm)
    count = get_num_layers_to_build(config, vp_stage, pp_rank)
    return TransformerBlockSubmodules(layers[first : first + count])


def get_gpt_decoder_layer_specs(
    config: TransformerConfig,
    use_transformer_engine: bool = False,
    normalization: str | None = None,
    qk_l2_norm: bool = False,
    vp_stage: int | None = None,
    pp_rank: int | None = None,
) -> list[ModuleSpec]:
    """Return the specs of all the model's layers, whichever pipeline stage asks."""
    return [_layer_spec(config, *kind, use_transformer_engine, qk_l2_norm) for kind in _kinds(config)]


def get_gpt_mtp_block_spec(
    config: TransformerConfig,
    spec: TransformerBlockSubmodules | ModuleSpec,
    use_transformer_engine: bool = False,
    vp_stage: int | None = None,
    pp_rank: int | None = None,
) -> MultiTokenPredictionBlockSubmodules | None:
    """Return the specs of multi-token prediction on the last pipeline stage, and None on the others.

    They are `mtp_num_layers` layers like the model's last.
    """
    if not config.mtp_num_layers:
        return None
    last_stage = len(layers_per_stage(config)) - 1
    if stage_number(config, vp_stage, pp_rank) < last_stage:
        return None
    layers = [spec] if isinstance(spec, ModuleSpec) else spec.layer_specs
    last = layers[-1] if layers else _layer_spec(config, *_kinds(config)[-1], use_transformer_engine)
    return MultiTokenPredictionBlockSubmodules([last] * config.mtp_num_layers)


def _kinds(config: TransformerConfig) -> list[tuple[bool, bool]]:
    """Say of each layer whether it has experts, and whether its attention is linear."""
    return list(zip(config.moe_layer_pattern, linear_layers(config), strict=True))


def _layer_spec(
    config: TransformerConfig,
    is_moe: bool,
    is_linear: bool,
    use_transformer_engine: bool,
    qk_l2_norm: bool = False,
) -> ModuleSpec:
    make = get_gpt_layer_with_transformer_engine_spec if use_transformer_engine else get_gpt_layer_local_spec
    layer = make(
        config.num_moe_experts if is_moe else None,
        moe_grouped_gemm=config.moe_grouped_gemm,
        qk_layernorm=config.qk_layernorm,
        multi_latent_attention=config.multi_latent_attention,
        qk_l2_norm=qk_l2_norm,
    )
    if is_linear:
        layer.submodules.self_attention = linear_attention_spec()
    return layer
