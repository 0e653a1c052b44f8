"""The table of our own modelling file, which computes the models that no published family does.

A flag that shapes a model or changes its logits, and is not listed here, is not written to the config. It
then reads back as another model, and the export is refused. So list a flag once the file implements it.
"""

from megatron.core._base.errors import UserError
from megatron.core._base.options import defaults, options
from megatron.core._base.roles import OF_THE_MODEL, Role
from megatron.core.models._families import expert_fields, fields, hybrid_fields, names
from megatron.core.models._families.family import Family
from megatron.core.models._families.fields import Translation, Values
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer._features import as_list

KIND = "megatron_moe"
MODULE = "modeling_megatron_moe"
AUTO_MAP = {
    "AutoConfig": f"configuration_{KIND}.MegatronMoeConfig",
    "AutoModel": f"{MODULE}.MegatronMoeModel",
    "AutoModelForCausalLM": f"{MODULE}.MegatronMoeForCausalLM",
}

_CHOICES = {
    "normalization": ("LayerNorm", "RMSNorm"),
    "position_embedding_type": ("learned_absolute", "rope", "yarn", "none"),
    "rope_type": ("rope", "yarn"),
    "moe_router_score_function": ("softmax", "sigmoid", "sqrtsoftplus"),
    "moe_router_dtype": (None, "fp32", "fp64"),
    "moe_router_load_balancing_type": (
        "aux_loss",
        "seq_aux_loss",
        "global_aux_loss",
        "sinkhorn",
        "quantile_balancing",
        "none",
    ),
    "softmax_type": ("vanilla", "off-by-one", "learnable"),
    "experimental_attention_variant": (None, "gated_delta_net", "gdn"),
}
"""The flags whose value is a word, each with the words that the file implements."""
_OTHERS = """
    hidden_size ffn_hidden_size max_position_embeddings add_bias_linear fp32_residual_connection
    layernorm_epsilon layernorm_zero_centered_gamma swiglu squared_relu bias_gelu_fusion
    quick_geglu glu_linear_offset activation_func_clamp_value

    num_attention_heads kv_channels add_qkv_bias qk_layernorm qk_layernorm_full_width
    multi_latent_attention q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim
    latent_layernorm_epsilon attention_output_gate

    rotary_base rotary_percent rotary_interleaved rotary_seq_len_interpolation_factor
    use_rope_scaling rope_scaling_factor
    rotary_scaling_factor original_max_position_embeddings beta_fast beta_slow mscale mscale_all_dim
    yarn_correction_range_round_to_int

    use_mup mup_base_hidden_size mup_embedding_mult mup_output_mult mup_base_head_dim mup_attn_scale_power

    num_moe_experts moe_ffn_hidden_size moe_shared_expert_intermediate_size moe_shared_expert_gate
    moe_router_topk moe_router_pre_softmax moe_router_topk_scaling_factor moe_router_enable_expert_bias
    moe_router_num_groups moe_router_group_topk moe_router_group_score_topk moe_latent_size
"""
_IMPLEMENTED = (*_CHOICES, *hybrid_fields.LINEAR_SIZES, *_OTHERS.split())
_OF_TRAINING = tuple(field.name for field, o in options(GPTConfig) if o.role is Role.OBJECTIVE)
"""The file applies the dropouts. The rest only come back with an import."""
_DEFAULTS = defaults(list(Role), GPTConfig)


def _check_settings(c: Values) -> Values:
    """A later release may have written settings that this one does not know, and would pass over."""
    for name in c["settings_in_use"]:
        if name not in _IMPLEMENTED:
            raise UserError(f"{name} is not supported; a later release may read it")
    for name, words in _CHOICES.items():
        if not set(as_list(c[name])) <= set(words):
            raise UserError(f"{name} = {c[name]!r} is not supported")
    for name in defaults(OF_THE_MODEL, GPTConfig).keys() - _IMPLEMENTED:
        fields.require(c, **{name: _DEFAULTS[name]})
    return {}


def _write_settings(a: GPTConfig) -> Values:
    in_use = [name for name in _IMPLEMENTED if getattr(a, name) != _DEFAULTS[name]]
    return {"settings_in_use": in_use}


def _read_attention_layers(c: Values) -> Values:
    windows = c["layer_windows"]
    if len(windows) != c["num_hidden_layers"] or len(set(windows) - {None}) > 1:
        raise UserError("layer_windows must give each layer null or the one size of window")
    flags = fields.window_on_layers(next(filter(None, windows), None), list(map(bool, windows)))
    if c["experimental_attention_variant"]:
        return flags | hybrid_fields.LINEAR_LAYERS.read(c)
    fields.require(c, layer_types=["full_attention"] * c["num_hidden_layers"])
    return flags


def _write_attention_layers(a: GPTConfig) -> Values:
    """`layer_types` tells transformers what a layer's cache is. That of a window keeps every token."""
    return hybrid_fields.LINEAR_LAYERS.write(a) | {"layer_windows": fields.layer_windows(a)}


FAMILY = Family(
    architecture="MegatronMoeForCausalLM",
    flags={"num_hidden_layers": "num_layers"} | {name: name for name in (*_IMPLEMENTED, *_OF_TRAINING)},
    translations=(
        Translation(_check_settings, _write_settings),
        Translation(_read_attention_layers, _write_attention_layers),
        fields.TIED,
        fields.HEADS,
        expert_fields.LAYER_TYPES,
    ),
    implied={},
    only={},
    defaults={name: _DEFAULTS[name] for name in (*_IMPLEMENTED, *_OF_TRAINING)},
    rows=names.OWN,
    keeps_mtp=True,
)
