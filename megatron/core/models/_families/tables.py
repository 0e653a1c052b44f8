"""One table for each family of Hugging Face models. Import and export both read it."""

from megatron.core._base.errors import UserError
from megatron.core.models._families import expert_fields, fields, hybrid_fields, names, own
from megatron.core.models._families.family import Family
from megatron.core.models._families.fields import Values

_GPT2 = Family(
    architecture="GPT2LMHeadModel",
    flags={
        "n_layer": "num_layers",
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_inner": "ffn_hidden_size",
        "n_positions": "max_position_embeddings",
        "layer_norm_epsilon": "layernorm_epsilon",
        "attn_pdrop": "attention_dropout",
        "embd_pdrop": "hidden_dropout",
        "resid_pdrop": "hidden_dropout",
    },
    translations=(fields.TIED, fields.GPT2_ACTIVATION),
    implied={},
    only={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    defaults={"n_inner": None, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
    | {"activation_function": "gelu_new", "attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1},
    rows=names.GPT2,
    layers="transformer.h",
)
_GATED = Family(
    architecture="",
    flags={
        "num_hidden_layers": "num_layers",
        "hidden_size": "hidden_size",
        "num_attention_heads": "num_attention_heads",
        "intermediate_size": "ffn_hidden_size",
        "max_position_embeddings": "max_position_embeddings",
        "rms_norm_eps": "layernorm_epsilon",
        "attention_dropout": "attention_dropout",
    },
    translations=(fields.TIED, fields.HEADS),
    implied={"normalization": "RMSNorm", "swiglu": True, "add_bias_linear": False, "hidden_dropout": 0.0},
    only={"hidden_act": "silu"},
    defaults={
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "tie_word_embeddings": False,
        "attention_dropout": 0.0,
    },
    rows=names.LLAMA,
)
_HEAD_SIZE = {"head_dim": "kv_channels"}
_GROUPED = _GATED.but("", fields.ROPE, flags=_HEAD_SIZE, defaults={"head_dim": None})
_TOPK = {"num_experts_per_tok": "moe_router_topk"}
_QWEN_EXPERTS = _TOPK | {"num_experts": "num_moe_experts", "moe_intermediate_size": "moe_ffn_hidden_size"}
_QWEN_MOE = _GROUPED.but(
    "",
    expert_fields.QWEN_LAYERS,
    expert_fields.BALANCING,
    expert_fields.RENORMALISED,
    rows=names.QWEN,
    flags=_QWEN_EXPERTS,
    defaults={"use_sliding_window": False, "sliding_window": 4096, "router_aux_loss_coef": 0.001},
)
_SHARED_EXPERTS = _GATED.but(
    "",
    expert_fields.DEEPSEEK_EXPERTS,
    expert_fields.DEEPSEEK_BALANCING,
    rows=names.GLM,
    flags=_TOPK | {"n_routed_experts": "num_moe_experts", "moe_intermediate_size": "moe_ffn_hidden_size"},
    implied={"moe_router_dtype": "fp32"},
    only={"moe_layer_freq": 1},
)
_BIASED_SIGMOID = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
_V3_EXPERTS = _SHARED_EXPERTS.but(
    "",
    expert_fields.V3_ROUTER,
    implied=_BIASED_SIGMOID,
    only={"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    defaults={"norm_topk_prob": True},
    keeps_mtp=True,
)


def _with_latent_attention(family: Family) -> Family:
    sizes = {
        "q_lora_rank": "q_lora_rank",
        "kv_lora_rank": "kv_lora_rank",
        "qk_nope_head_dim": "qk_head_dim",
        "qk_rope_head_dim": "qk_pos_emb_head_dim",
        "v_head_dim": "v_head_dim",
    }
    return family.but(
        "",
        fields.LATENT_ROPE,
        rows=names.DEEPSEEK,
        flags=sizes,
        implied={"multi_latent_attention": True, "qk_layernorm": True, "latent_layernorm_epsilon": 1e-6},
        only={"attention_bias": False, "rope_interleave": True},
    )


_DEEPSEEK_V3 = _with_latent_attention(_V3_EXPERTS).but(
    "DeepseekV3ForCausalLM",
    expert_fields.FIRST_DENSE,
    defaults={"first_k_dense_replace": 3, "routed_scaling_factor": 2.5},
)
_GLM_DEFAULTS = {"rms_norm_eps": 1e-5, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_QWEN_HYBRID = _GATED.but(
    "",
    fields.PARTIAL_ROPE,
    hybrid_fields.LINEAR_LAYERS,
    expert_fields.BALANCING,
    flags=_HEAD_SIZE
    | _QWEN_EXPERTS
    | {"shared_expert_intermediate_size": "moe_shared_expert_intermediate_size"}
    | {name: name for name in hybrid_fields.LINEAR_SIZES},
    implied={"experimental_attention_variant": "gated_delta_net", "attention_output_gate": True}
    | {"qk_layernorm": True, "layernorm_zero_centered_gamma": True, "moe_shared_expert_gate": True},
    only={"attention_bias": False, "use_sliding_window": False}
    | {"attn_output_gate": True, "output_gate_type": "swish"},
    defaults=hybrid_fields.LINEAR_SIZES
    | {"head_dim": 256, "num_key_value_heads": 2, "partial_rotary_factor": 0.25}
    | {"router_aux_loss_coef": 0.001},
    left_out={"mtp.": "multi-token prediction", "model.visual.": "the vision tower"},
)

PUBLISHED = {
    "gpt2": _GPT2,
    "llama": _GROUPED.but("LlamaForCausalLM", fields.LLAMA_BIASES),
    "mistral": _GROUPED.but(
        "MistralForCausalLM", fields.WINDOW, defaults={"sliding_window": 4096, "num_key_value_heads": 8}
    ),
    "qwen2": _GROUPED.but(
        "Qwen2ForCausalLM",
        fields.LAYER_WINDOWS,
        implied={"add_qkv_bias": True},
        defaults={"use_sliding_window": False, "sliding_window": 4096},
    ),
    "qwen3": _GROUPED.but(
        "Qwen3ForCausalLM",
        fields.LAYER_WINDOWS,
        implied={"qk_layernorm": True},
        only={"attention_bias": False},
        defaults={"use_sliding_window": False, "sliding_window": 4096}
        | {"head_dim": 128, "num_key_value_heads": 32},
    ),
    "mixtral": _GROUPED.but(
        "MixtralForCausalLM",
        expert_fields.ONE_WIDTH,
        fields.WINDOW,
        expert_fields.BALANCING,
        rows=names.MIXTRAL,
        flags=_TOPK | {"num_local_experts": "num_moe_experts"},
        defaults={
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "num_key_value_heads": 8,
            "router_aux_loss_coef": 0.001,
        },
    ),
    "qwen2_moe": _QWEN_MOE.but(
        "Qwen2MoeForCausalLM",
        fields.LAYER_WINDOWS,
        flags={
            "qkv_bias": "add_qkv_bias",
            "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
        },
        implied={"moe_shared_expert_gate": True},
        defaults={"qkv_bias": True},
    ),
    "qwen3_moe": _QWEN_MOE.but(
        "Qwen3MoeForCausalLM",
        fields.SWITCHED_WINDOW,
        implied={"qk_layernorm": True},
        only={"attention_bias": False},
    ),
    "olmoe": _GATED.but(
        "OlmoeForCausalLM",
        fields.ROPE,
        expert_fields.ONE_WIDTH,
        expert_fields.RENORMALISED,
        expert_fields.BALANCING,
        rows=names.QWEN,
        flags=_TOPK | {"num_experts": "num_moe_experts"},
        implied={"qk_layernorm_full_width": True},
        only={"attention_bias": False, "clip_qkv": None},
        defaults={"rms_norm_eps": 1e-5, "router_aux_loss_coef": 0.01},
    ),
    "deepseek_v2": _with_latent_attention(_SHARED_EXPERTS).but(
        "DeepseekV2ForCausalLM",
        expert_fields.FIRST_DENSE,
        expert_fields.V2_ROUTER,
        implied={"moe_router_pre_softmax": True},
        only={"scoring_func": "softmax", "mlp_bias": False},
        defaults={"first_k_dense_replace": 0, "routed_scaling_factor": 1.0, "topk_method": "greedy"},
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3.but("DeepseekV3ForCausalLM", runs_as="deepseek_v3"),
    "glm4_moe": _V3_EXPERTS.but(
        "Glm4MoeForCausalLM",
        fields.PARTIAL_ROPE,
        expert_fields.FIRST_DENSE,
        flags=_HEAD_SIZE | {"attention_bias": "add_qkv_bias", "use_qk_norm": "qk_layernorm"},
        defaults=_GLM_DEFAULTS
        | {"head_dim": None, "num_key_value_heads": 8, "partial_rotary_factor": 0.5}
        | {"attention_bias": False, "use_qk_norm": False}
        | {"first_k_dense_replace": 1, "routed_scaling_factor": 1.0},
    ),
    "glm4_moe_lite": _with_latent_attention(_V3_EXPERTS).but(
        "Glm4MoeLiteForCausalLM",
        expert_fields.LAYER_TYPES,
        defaults=_GLM_DEFAULTS | {"routed_scaling_factor": 1.8},
    ),
    "minimax_m2": _GATED.but(
        "MiniMaxM2ForCausalLM",
        fields.COUNTED_ROPE,
        fields.ONLY_FULL_ATTENTION,
        expert_fields.ONE_WIDTH,
        expert_fields.SEVERAL_EXPERTS,
        expert_fields.BALANCING,
        rows=names.MINIMAX,
        flags=_HEAD_SIZE | _TOPK | {"num_local_experts": "num_moe_experts"},
        implied=_BIASED_SIGMOID | {"qk_layernorm_full_width": True},
        only={"scoring_func": "sigmoid", "use_routing_bias": True, "shared_intermediate_size": 0}
        | {"use_qk_norm": True, "qk_norm_type": "per_layer", "attention_bias": False, "sliding_window": None}
        | {"layernorm_full_attention_beta": 1.0, "layernorm_mlp_beta": 1.0},
        defaults={"head_dim": 128, "num_key_value_heads": 8}
        | {"rope_theta": 5e6, "router_aux_loss_coef": 0.001},
    ),
    "gpt_oss": _GATED.but(
        "GptOssForCausalLM",
        fields.YARN_BY_DEFAULT,
        hybrid_fields.ALTERNATING_WINDOWS,
        expert_fields.ONE_WIDTH,
        expert_fields.CLAMP,
        expert_fields.BALANCING,
        rows=names.GPT_OSS,
        flags=_HEAD_SIZE | _TOPK | {"num_local_experts": "num_moe_experts"},
        implied={"swiglu": False, "quick_geglu": True, "glu_linear_offset": 1.0}
        | {"add_bias_linear": True, "softmax_type": "learnable"},
        only={"attention_bias": True, "swiglu_alpha": 1.702},
        defaults={"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "swiglu_limit": 7.0}
        | {"rms_norm_eps": 1e-5, "rope_theta": 1.5e5, "router_aux_loss_coef": 0.001},
    ),
    "qwen3_next": _QWEN_HYBRID.but(
        "Qwen3NextForCausalLM",
        expert_fields.QWEN_LAYERS,
        expert_fields.RENORMALISED,
        rows=names.QWEN3_NEXT,
        defaults={"norm_topk_prob": True},
    ),
    "qwen3_5_moe_text": _QWEN_HYBRID.but(
        "Qwen3_5MoeForCausalLM",
        rows=names.QWEN3_5,
        only={"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1},
        defaults={"intermediate_size": None},
    ),
}
"""By `model_type`. An export takes the first that fits."""
FAMILIES = PUBLISHED | {own.KIND: own.FAMILY}


def text_model(config: Values) -> Values:
    """Give the config of the language model, which that of a multimodal model holds as `text_config`."""
    kind, inner = f"{config.get('model_type')}_text", config.get("text_config")
    if kind not in PUBLISHED or not isinstance(inner, dict):
        return config
    of_the_whole = {
        name: config[name] for name in ("tie_word_embeddings", "quantization_config") if config.get(name)
    }
    return inner | of_the_whole | {"model_type": kind}


def flags_of(config: Values) -> Values:
    """Read a parsed `config.json` as our flags, by field name. Only weights tell whether it has MTP."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UserError(f"model_type = {kind!r} is not supported, only {', '.join(FAMILIES)}")
    experts = config.get("num_local_experts", config.get("num_experts"))  # Its name varies with the version.
    spellings = {"num_experts": experts, "num_local_experts": experts} if experts else {}
    try:
        return FAMILIES[kind].read(spellings | config)
    except KeyError as error:
        raise UserError(f"it has no {error.args[0]}") from None
    except (TypeError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise UserError(f"one of its fields has an impossible value ({error})") from None
