"""One table for each family of Hugging Face models. Import and export both read it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from megatron._convert import fields, names
from megatron._convert.fields import Translation, Values
from megatron._convert.model import Part, config_of
from megatron.core._base.errors import UserError
from megatron.core._base.options import differing
from megatron.core._base.roles import OF_THE_MODEL
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer._features import has_capacity, uses_sinkhorn


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str
    flags: Mapping[str, str]
    """Config fields that are flags under another name."""
    translations: tuple[Translation, ...]
    implied: Values
    """Flags that the family always has."""
    only: Values
    """Config fields of which one value is supported."""
    defaults: Values = field(default_factory=dict)
    """What `transformers` assumes for an absent field. Sizes have none."""
    rows: Mapping[str, names.Row]
    layers: str = "model.layers"

    def but(
        self, architecture: str, *translations: Translation, rows: Any = None, **more: Values
    ) -> "Family":
        """This family, with more entries in its tables."""
        return replace(
            self,
            architecture=architecture,
            translations=self.translations + translations,
            rows=rows or self.rows,
            **{name: getattr(self, name) | values for name, values in more.items()},
        )

    def read(self, config: Values) -> Values:
        """The flags that `config` describes."""
        config = self.defaults | config
        fields.require(config, **self.only)
        flags = self.implied | {flag: config[name] for name, flag in self.flags.items()}
        for translation in self.translations:
            flags |= translation.read(config)
        return flags

    def write(self, ours: GPTConfig) -> Values:
        config = {"architectures": [self.architecture], **self.only}
        config |= {name: getattr(ours, flag) for name, flag in self.flags.items()}
        for translation in self.translations:
            config |= translation.write(ours)
        return config

    def row(self, part: Part, ours: GPTConfig) -> names.Row:
        return names.row_of(part, self.rows, self.layers, ours.num_layers)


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
_ROTARY = Family(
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
    translations=(fields.TIED, fields.HEADS, fields.ROPE),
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
_GROUPED = _ROTARY.but("", flags={"head_dim": "kv_channels"}, defaults={"head_dim": None})
_TOPK = {"num_experts_per_tok": "moe_router_topk"}
_QWEN_MOE = _GROUPED.but(
    "",
    fields.QWEN_LAYERS,
    fields.BALANCING,
    fields.RENORMALISED,
    rows=names.QWEN,
    flags=_TOPK | {"num_experts": "num_moe_experts", "moe_intermediate_size": "moe_ffn_hidden_size"},
    defaults={"use_sliding_window": False, "sliding_window": 4096, "router_aux_loss_coef": 0.001},
)
_DEEPSEEK = _ROTARY.but(
    "",
    fields.DEEPSEEK_EXPERTS,
    fields.DEEPSEEK_BALANCING,
    rows=names.DEEPSEEK,
    flags=_TOPK
    | {
        "n_routed_experts": "num_moe_experts",
        "moe_intermediate_size": "moe_ffn_hidden_size",
        "q_lora_rank": "q_lora_rank",
        "kv_lora_rank": "kv_lora_rank",
        "qk_nope_head_dim": "qk_head_dim",
        "qk_rope_head_dim": "qk_pos_emb_head_dim",
        "v_head_dim": "v_head_dim",
    },
    implied={"multi_latent_attention": True, "qk_layernorm": True, "moe_router_dtype": "fp32"},
    only={"attention_bias": False, "moe_layer_freq": 1},
)

FAMILIES = {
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
    "mixtral": _GROUPED.but(
        "MixtralForCausalLM",
        fields.ONE_WIDTH,
        fields.WINDOW,
        fields.BALANCING,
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
    "olmoe": _ROTARY.but(
        "OlmoeForCausalLM",
        fields.ONE_WIDTH,
        fields.RENORMALISED,
        fields.BALANCING,
        rows=names.QWEN,
        flags=_TOPK | {"num_experts": "num_moe_experts"},
        implied={"qk_layernorm_full_width": True},
        only={"attention_bias": False, "clip_qkv": None},
        defaults={"rms_norm_eps": 1e-5, "router_aux_loss_coef": 0.01},
    ),
    "deepseek_v2": _DEEPSEEK.but(
        "DeepseekV2ForCausalLM",
        fields.V2_ROUTER,
        implied={"moe_router_pre_softmax": True},
        only={"scoring_func": "softmax", "mlp_bias": False},
        defaults={"first_k_dense_replace": 0, "routed_scaling_factor": 1.0, "topk_method": "greedy"},
    ),
    "deepseek_v3": _DEEPSEEK.but(
        "DeepseekV3ForCausalLM",
        fields.V3_ROUTER,
        implied={"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True},
        only={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "rope_interleave": True},
        defaults={"first_k_dense_replace": 3, "routed_scaling_factor": 2.5, "norm_topk_prob": True},
    ),
}
"""By `model_type`. An export takes the first that fits."""


def flags_of(config: Values) -> Values:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UserError(f"model_type = {kind!r} is not supported, only {', '.join(FAMILIES)}")
    experts = config.get("num_local_experts", config.get("num_experts"))  # Its name varies with the version.
    try:
        return FAMILIES[kind].read({"num_experts": experts} | config if experts else config)
    except KeyError as error:
        raise UserError(f"it has no {error.args[0]}") from None
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"one of its fields has an impossible value ({error})") from None


def fitting_config(ours: GPTConfig, original: Values | None) -> Values:
    """The config that computes what `ours` do at inference: `original` if it still does."""
    if ours.num_moe_experts and has_capacity(ours):
        raise UserError(
            f"The model drops tokens beyond --moe-expert-capacity-factor {ours.moe_expert_capacity_factor}, "
            "and no Hugging Face family does. Add --dropless to export it as a model that drops none."
        )
    ours = _at_inference(ours)
    candidates = [{"model_type": kind} | family.write(ours) for kind, family in FAMILIES.items()]
    obstacles = []
    for config in [original, *candidates] if original else candidates:
        try:
            flags = flags_of(config)
            theirs = _at_inference(config_of(flags | {"mtp_num_layers": ours.mtp_num_layers}))
        except UserError:  # Such as a family with experts, and a model without.
            continue
        found = _differences(ours, theirs)
        if config["model_type"] == "deepseek_v3":  # No bias is a bias of zero.
            found.pop("moe_router_enable_expert_bias", None)
        if not found:
            return config
        is_other_kind = bool(ours.num_moe_experts) != bool(theirs.num_moe_experts)
        obstacles.append((is_other_kind, len(found), config["model_type"], list(found.values())))
    nearest = [f"  - {kind}: {'; '.join(lines)}" for _, _, kind, lines in sorted(obstacles)[:3]]
    opening = "No Hugging Face family computes this model. The nearest, and the settings in the way:"
    raise UserError("\n".join([opening, *nearest]))


def _at_inference(ours: GPTConfig) -> GPTConfig:
    """With one spelling for all the settings that give the same logits."""
    a = copy.copy(ours)
    if uses_sinkhorn(a):  # The export has made sure that its offsets are zero.
        a.moe_router_load_balancing_type = "none"
        a.moe_router_pre_softmax = True
        a.moe_router_score_function = "sigmoid" if a.moe_router_topk == 1 else "softmax"
    a.moe_router_pre_softmax &= a.moe_router_score_function == "softmax"
    a.moe_router_topk_scaling_factor = a.moe_router_topk_scaling_factor or 1
    if a.moe_router_group_topk is None or a.moe_router_group_topk == a.moe_router_num_groups:
        a.moe_router_num_groups = a.moe_router_group_topk = a.moe_router_group_score_topk = None
    else:
        a.moe_router_group_score_topk = (
            a.moe_router_group_score_topk or a.moe_router_topk // a.moe_router_group_topk
        )
    a.window_size = (a.window_size[0], 0) if a.window_size and a.window_size[0] >= 0 else None
    a.mscale = a.mscale or 1
    if a.rotary_scaling_factor == 1:
        a.rope_type = "rope"
    is_latent = a.multi_latent_attention and a.position_embedding_type != "learned_absolute"
    if is_latent or (a.position_embedding_type == "yarn" and a.rotary_scaling_factor == 1):
        a.position_embedding_type = "rope"
    return a


def _differences(ours: GPTConfig, theirs: GPTConfig) -> dict[str, str]:
    lines = {}
    for option, declared in differing(ours, theirs, OF_THE_MODEL, GPTConfig):
        flag, value, needed = declared.flags[0], getattr(ours, option.name), getattr(theirs, option.name)
        if isinstance(value, bool):
            lines[option.name] = f"needs {flag}" if value == option.default else f"has no {flag}"
        elif needed is None:
            lines[option.name] = f"has no {flag} {value}"
        else:
            lines[option.name] = (
                f"needs {flag} {needed}" if value is None else f"needs {flag} {needed}, not {value}"
            )
    sharpens = ours.multi_latent_attention and ours.mscale_all_dim and ours.rotary_scaling_factor > 1
    if sharpens and ours.rope_type == "rope":
        lines["mscale_all_dim"] = "has --mscale-all-dim only with --rope-type yarn"
    return lines
