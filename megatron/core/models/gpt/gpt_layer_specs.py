"""Specs of GPT layers. There is one implementation, so the keywords that choose Megatron's have no effect."""

from megatron.core._errors import UserError
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import (
    ModuleSpec,
    TransformerConfig,
    TransformerLayer,
    TransformerLayerSubmodules,
)
from megatron.core.transformer._norm import Norm
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

__all__ = [
    "get_gpt_decoder_block_spec",
    "get_gpt_layer_local_spec",
    "get_gpt_layer_with_transformer_engine_spec",
]


def get_gpt_layer_local_spec(
    num_experts: int | None = None,
    moe_grouped_gemm: bool = False,
    qk_layernorm: bool = False,
    multi_latent_attention: bool = False,
    *,
    normalization: str | None = None,
    qk_l2_norm: bool = False,
    moe_use_legacy_grouped_gemm: bool = False,
) -> ModuleSpec:
    """One layer: MoE if `num_experts` is given, else dense. Sizes and the kind of norm come from the config."""
    if multi_latent_attention or qk_l2_norm:
        raise UserError("multi_latent_attention and qk_l2_norm are not supported; leave them off.")
    head_norm = ModuleSpec(Norm, {"per_head": True}) if qk_layernorm else None
    attention = SelfAttentionSubmodules(
        ColumnParallelLinear, DotProductAttention, RowParallelLinear, head_norm, head_norm
    )
    layer = TransformerLayerSubmodules(
        input_layernorm=Norm,
        self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
        pre_mlp_layernorm=Norm,
        mlp=ModuleSpec(MoELayer, submodules=MoESubmodules())
        if num_experts
        else ModuleSpec(MLP, submodules=MLPSubmodules()),
    )
    return ModuleSpec(TransformerLayer, submodules=layer)


get_gpt_layer_with_transformer_engine_spec = get_gpt_layer_local_spec


def get_gpt_decoder_block_spec(
    config: TransformerConfig,
    use_transformer_engine: bool = False,
    normalization: str | None = None,
    qk_l2_norm: bool = False,
    vp_stage: int | None = None,
    pp_rank: int | None = None,
) -> TransformerBlockSubmodules:
    """This stage's layers, dense or MoE as `moe_layer_freq` says."""
    first = get_transformer_layer_offset(config, vp_stage, pp_rank)
    pattern = config.moe_layer_pattern[first : first + get_num_layers_to_build(config, vp_stage, pp_rank)]
    return TransformerBlockSubmodules(
        [
            get_gpt_layer_local_spec(
                config.num_moe_experts if is_moe else None,
                qk_layernorm=config.qk_layernorm,
                qk_l2_norm=qk_l2_norm,
            )
            for is_moe in pattern
        ]
    )
