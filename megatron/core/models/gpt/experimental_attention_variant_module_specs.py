"""Megatron's names for the specs of models with linear attention."""

from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_decoder_layer_specs,
    linear_attention_spec,
)
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

__all__ = [
    "get_gated_delta_net_module_spec",
    "get_transformer_block_with_experimental_attention_variant_spec",
    "get_transformer_layer_with_experimental_attention_variant_spec",
]


def get_gated_delta_net_module_spec(config: TransformerConfig) -> ModuleSpec:
    """Return the spec of Gated DeltaNet, for a layer's `self_attention`. The layer's config sizes it."""
    return linear_attention_spec()


def get_transformer_block_with_experimental_attention_variant_spec(
    config: TransformerConfig, vp_stage: int | None = None, pp_rank: int | None = None
) -> TransformerBlockSubmodules:
    """Return `get_gpt_decoder_block_spec`, with the parameter names of `config.transformer_impl`."""
    use_transformer_engine = config.transformer_impl == "transformer_engine"
    return get_gpt_decoder_block_spec(config, use_transformer_engine, vp_stage=vp_stage, pp_rank=pp_rank)


def get_transformer_layer_with_experimental_attention_variant_spec(
    config: TransformerConfig,
) -> list[ModuleSpec]:
    """Return `get_gpt_decoder_layer_specs`, with the parameter names of `config.transformer_impl`."""
    return get_gpt_decoder_layer_specs(config, config.transformer_impl == "transformer_engine")
