"""Finds and checks the layers that `--spec` names."""

import inspect

from megatron.core._base.errors import UserError
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.spec_utils import import_module
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build


def layer_specs(config: GPTConfig, vp_stage: int | None) -> ModuleSpec | TransformerBlockSubmodules:
    """Give the specs of this stage's layers: the usual ones, or those of `--spec`."""
    if config.spec is None:
        return get_gpt_decoder_block_spec(config, vp_stage=vp_stage)
    found, given = import_module(config.spec), f"--spec {' '.join(config.spec)}"
    if callable(found) and not isinstance(found, ModuleSpec | type):
        _require_one_argument(found, given)
        found = found(config)
    if isinstance(found, ModuleSpec):
        _require_a_layer(found, given)
        _require_one_kind_of_layer(config, given)
        _require_the_flags_parts(found, config, given)
        return found
    if not isinstance(found, TransformerBlockSubmodules):
        raise UserError(
            f"{given} is of the type {type(found).__name__}. It must give the ModuleSpec of a layer, or "
            "the TransformerBlockSubmodules of this stage, as get_gpt_decoder_block_spec(config) does."
        )
    if len(found.layer_specs) != (wanted := get_num_layers_to_build(config, vp_stage)):
        raise UserError(
            f"{given} gives {len(found.layer_specs)} layers, and this pipeline stage has {wanted}. Give one "
            "ModuleSpec for all layers, or change those of get_gpt_decoder_block_spec(config)."
        )
    for layer in found.layer_specs:
        _require_a_layer(layer, given)
    return found


def _require_one_argument(function: object, given: str) -> None:
    assert callable(function)
    try:
        inspect.signature(function).bind("the config")
    except TypeError:
        raise UserError(f"{given} is a function, so it must take one argument: the config.") from None


def _require_a_layer(spec: ModuleSpec, given: str) -> None:
    layer_class = spec.module if isinstance(spec, ModuleSpec) else spec
    try:
        inspect.signature(layer_class.forward).bind("self", "hidden", attention_mask=None, microbatch=None)
    except (AttributeError, TypeError):
        raise UserError(
            f"{given} gives {layer_class!r}, which is no layer: its forward must take (hidden_states, "
            "attention_mask, **kwargs). To replace a part, set it in the submodules of a layer's spec."
        ) from None


def _require_one_kind_of_layer(config: GPTConfig, given: str) -> None:
    if len(set(config.moe_layer_pattern)) > 1:
        raise UserError(
            f"{given} is one spec for all layers, which would ignore --moe-layer-freq. Give a function that "
            "changes the layers of get_gpt_decoder_block_spec(config)."
        )


def _require_the_flags_parts(layer: ModuleSpec, config: GPTConfig, given: str) -> None:
    """Refuse a spec whose library parts would pass over a flag."""
    mlp = getattr(layer.submodules, "mlp", None)
    if config.num_moe_experts and getattr(mlp, "module", mlp) is MLP:
        raise UserError(
            f"{given} has a dense MLP, which would ignore --num-experts {config.num_moe_experts}. Give "
            "get_gpt_layer_local_spec its num_experts, or drop the flag."
        )
    attention = getattr(getattr(layer.submodules, "self_attention", None), "submodules", None)
    lacks_a_norm = getattr(attention, "q_layernorm", "unknown") is None
    if config.qk_layernorm and lacks_a_norm and not config.qk_layernorm_full_width:
        raise UserError(
            f"{given} has no q_layernorm, so it would ignore --qk-layernorm. Give get_gpt_layer_local_spec "
            "qk_layernorm=True, or drop the flag."
        )
