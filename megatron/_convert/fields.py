"""Fields of Hugging Face's `config.json` that are no single flag: how to read each, and how to write it.

A writer writes the nearest that the family can say. Whether that is the same model is judged by reading it
back.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from megatron.core._base.errors import UserError
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer._features import as_list, uses_yarn
from megatron.training._messages import log

Values = dict[str, Any]


class Translation(NamedTuple):
    read: Callable[[Values], Values]
    """From their config to our flags."""
    write: Callable[[GPTConfig], Values]
    """From our config to theirs."""


def require(config: Values, **supported: Any) -> None:
    for name, value in supported.items():
        if config.get(name, value) != value:
            raise UserError(f"{name} = {config[name]!r} is not supported, only {value!r}")


def _as_freq(pattern: list[bool]) -> Values:
    return {"moe_layer_freq": 1 if all(pattern) else [int(is_moe) for is_moe in pattern]}


def _read_heads(c: Values) -> Values:
    groups = c.get("num_key_value_heads") or c["num_attention_heads"]
    return {"group_query_attention": groups != c["num_attention_heads"], "num_query_groups": groups}


HEADS = Translation(_read_heads, lambda a: {"num_key_value_heads": a.num_query_groups})

_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN = ("original_max_position_embeddings", "beta_fast", "beta_slow")


def _read_rope(c: Values) -> Values:
    """Version 5 of `transformers` gathers all of it under `rope_parameters`."""
    rope: Values = {name: c[name] for name in ("rope_theta", "partial_rotary_factor") if name in c}
    rope = {**rope, **(c.get("rope_scaling") or c.get("rope_parameters") or {})}
    kind, is_latent = rope.get("rope_type", rope.get("type", "default")), "deepseek" in c["model_type"]
    require(rope, partial_rotary_factor=1.0)
    flags = {"position_embedding_type": "rope", "rotary_base": rope["rope_theta"]}
    if kind == "default":
        return flags | ({"rope_type": "rope"} if is_latent else {})
    if kind == "yarn":
        return flags | _read_yarn(rope, c) | {"rope_type" if is_latent else "position_embedding_type": "yarn"}
    if kind == "linear" and not is_latent:
        return flags | {"rotary_seq_len_interpolation_factor": rope["factor"]}
    if kind == "llama3" and not is_latent:
        require(rope, **_LLAMA3)
        return flags | {"use_rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    kinds = "default and yarn" if is_latent else "default, linear, llama3 and yarn"
    raise UserError(f"rope_type = {kind!r} in rope_scaling or rope_parameters is not supported, only {kinds}")


def _read_yarn(rope: Values, c: Values) -> Values:
    require(rope, attention_factor=None, truncate=True)
    flags = {"original_max_position_embeddings": c["max_position_embeddings"]}
    flags |= {name: rope[name] for name in _YARN if rope.get(name)}
    if rope.get("mscale_all_dim"):
        if not rope.get("mscale"):
            raise UserError("mscale_all_dim without mscale is not supported")
        flags |= {name: rope[name] for name in ("mscale", "mscale_all_dim")}
    factor = rope.get("factor") or c["max_position_embeddings"] / flags["original_max_position_embeddings"]
    return flags | {"rotary_scaling_factor": factor}


def _write_rope(a: GPTConfig) -> Values:
    scaling = None
    if uses_yarn(a):
        if a.rotary_scaling_factor != 1:
            gains = ("mscale", "mscale_all_dim") if a.mscale_all_dim else ()
            scaling = {"type": "yarn", "rope_type": "yarn", "factor": float(a.rotary_scaling_factor)}
            scaling |= {name: getattr(a, name) for name in (*_YARN, *gains)}
    elif a.use_rope_scaling:
        scaling = {"rope_type": "llama3", "factor": float(a.rope_scaling_factor), **_LLAMA3}
    elif a.rotary_seq_len_interpolation_factor:
        scaling = {"rope_type": "linear", "factor": float(a.rotary_seq_len_interpolation_factor)}
    return {"rope_theta": float(a.rotary_base), "rope_scaling": scaling}


ROPE = Translation(_read_rope, _write_rope)


def _read_window(c: Values) -> Values:
    """Theirs counts the token itself."""
    tokens = c.get("sliding_window") if c.get("use_sliding_window", True) else None
    return {"window_size": (tokens - 1, 0) if tokens else None}


def _window(a: GPTConfig) -> int | None:
    return a.window_size[0] + 1 if a.window_size and a.window_size[0] >= 0 else None


WINDOW = Translation(_read_window, lambda a: {"sliding_window": _window(a)})
SWITCHED_WINDOW = Translation(
    _read_window, lambda a: {"sliding_window": _window(a), "use_sliding_window": _window(a) is not None}
)


def _read_layer_windows(c: Values) -> Values:
    """Qwen2 gives a window to the layers from `max_window_layers` on, Qwen2-MoE to every other before it."""
    limit, is_moe = c.get("max_window_layers", 28), c["model_type"] == "qwen2_moe"
    slides = [i % 2 == 0 and i < limit if is_moe else i >= limit for i in range(c["num_hidden_layers"])]
    if c.get("layer_types"):
        slides = [kind == "sliding_attention" for kind in c["layer_types"]]
    if not (c["use_sliding_window"] and any(slides)):
        return {}
    if not all(slides):
        raise UserError("use_sliding_window is supported only if layer_types gives every layer the window")
    return _read_window(c)


def _write_layer_windows(a: GPTConfig) -> Values:
    kind = "full_attention" if _window(a) is None else "sliding_attention"
    return SWITCHED_WINDOW.write(a) | {"layer_types": [kind] * a.num_layers}


LAYER_WINDOWS = Translation(_read_layer_windows, _write_layer_windows)


def _read_llama_biases(c: Values) -> Values:
    if bool(c.get("attention_bias")) != bool(c.get("mlp_bias")):
        raise UserError("attention_bias and mlp_bias are supported only together")
    return {"add_bias_linear": bool(c.get("mlp_bias"))}


LLAMA_BIASES = Translation(
    _read_llama_biases, lambda a: {"attention_bias": a.add_bias_linear, "mlp_bias": a.add_bias_linear}
)
TIED = Translation(
    lambda c: {"untie_embeddings_and_output_weights": not c["tie_word_embeddings"]},
    lambda a: {"tie_word_embeddings": not a.untie_embeddings_and_output_weights},
)

_GPT2_ACTIVATIONS = {
    "gelu_new": {"bias_gelu_fusion": True},
    "gelu_pytorch_tanh": {"bias_gelu_fusion": True},
    "gelu_fast": {"bias_gelu_fusion": True},
    "gelu": {"bias_gelu_fusion": False},
    "relu2": {"squared_relu": True},
}


def _read_gpt2_activation(c: Values) -> Values:
    if (name := c["activation_function"]) not in _GPT2_ACTIVATIONS:
        raise UserError(
            f"activation_function = {name!r} is not supported, only {', '.join(_GPT2_ACTIVATIONS)}"
        )
    return _GPT2_ACTIVATIONS[name]


GPT2_ACTIVATION = Translation(
    _read_gpt2_activation,
    lambda a: {
        "activation_function": "relu2" if a.squared_relu else "gelu_new" if a.bias_gelu_fusion else "gelu"
    },
)

ONE_WIDTH = Translation(
    lambda c: dict.fromkeys(("ffn_hidden_size", "moe_ffn_hidden_size"), c["intermediate_size"]),
    lambda a: {"intermediate_size": a.moe_ffn_hidden_size or a.ffn_hidden_size},
)
RENORMALISED = Translation(
    lambda c: {"moe_router_pre_softmax": not c.get("norm_topk_prob")},
    lambda a: {"norm_topk_prob": not a.moe_router_pre_softmax},
)


def _read_qwen_layers(c: Values) -> Values:
    dense, step = c.get("mlp_only_layers") or [], c.get("decoder_sparse_step", 1)
    return _as_freq([i not in dense and (i + 1) % step == 0 for i in range(c["num_hidden_layers"])])


def _write_qwen_layers(a: GPTConfig) -> Values:
    dense = [i for i, is_moe in enumerate(a.moe_layer_pattern) if not is_moe]
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


QWEN_LAYERS = Translation(_read_qwen_layers, _write_qwen_layers)


def _read_deepseek_experts(c: Values) -> Values:
    pattern = [i >= c["first_k_dense_replace"] for i in range(c["num_hidden_layers"])]
    shared = (c["n_shared_experts"] or 0) * c["moe_intermediate_size"]
    if not shared:
        raise UserError(f"n_shared_experts = {c['n_shared_experts']} is not supported, only 1 or more")
    factor = c["routed_scaling_factor"]
    return _as_freq(pattern) | {
        "moe_shared_expert_intermediate_size": shared,
        "moe_router_topk_scaling_factor": None if factor == 1 else factor,
    }


def _write_deepseek_experts(a: GPTConfig) -> Values:
    shared = (a.moe_shared_expert_intermediate_size or 0) // (a.moe_ffn_hidden_size or 1)
    return {
        "first_k_dense_replace": [*a.moe_layer_pattern, True].index(True),
        "n_shared_experts": max(shared, 1),
        "routed_scaling_factor": float(a.moe_router_topk_scaling_factor or 1),
    }


DEEPSEEK_EXPERTS = Translation(_read_deepseek_experts, _write_deepseek_experts)


def _read_groups(c: Values, scored_by: int) -> Values:
    """A group's score is the sum of its best `scored_by` experts; Megatron's number follows from top-k."""
    groups, chosen = c["n_group"], c["topk_group"]
    flags = {"moe_router_num_groups": groups, "moe_router_group_topk": chosen}
    if groups == chosen:
        return flags if (groups or 1) > 1 and groups <= c["num_experts_per_tok"] else {}
    is_usual = c["num_experts_per_tok"] // chosen == scored_by
    return flags | ({} if is_usual else {"moe_router_group_score_topk": scored_by})


def _write_groups(a: GPTConfig) -> Values:
    return {"n_group": a.moe_router_num_groups or 1, "topk_group": a.moe_router_group_topk or 1}


def _read_v2_router(c: Values) -> Values:
    if c["topk_method"] == "greedy":
        return {}
    require(c, topk_method="group_limited_greedy")
    return _read_groups(c, scored_by=1)


def _write_v2_router(a: GPTConfig) -> Values:
    method = "group_limited_greedy" if a.moe_router_group_topk else "greedy"
    return _write_groups(a) | {"topk_method": method, "norm_topk_prob": False}


def _read_v3_router(c: Values) -> Values:
    """Sigmoid weights are normalised here exactly when a token has several."""
    require(c, norm_topk_prob=c["num_experts_per_tok"] > 1)
    return _read_groups(c, scored_by=2)


V2_ROUTER = Translation(_read_v2_router, _write_v2_router)
V3_ROUTER = Translation(
    _read_v3_router, lambda a: _write_groups(a) | {"norm_topk_prob": a.moe_router_topk > 1}
)


def _read_balancing(c: Values) -> Values:
    flags = {"moe_aux_loss_coeff": c["router_aux_loss_coef"] or 0.0}
    return flags | {"moe_input_jitter_eps": c.get("router_jitter_noise") or None}


def _balancing_weight(a: GPTConfig) -> float:
    return float(sum(as_list(a.moe_aux_loss_coeff)))


def _read_deepseek_balancing(c: Values) -> Values:
    kind = "seq_aux_loss" if c.get("seq_aux", True) else "aux_loss"
    return {"moe_router_load_balancing_type": kind, "moe_aux_loss_coeff": c.get("aux_loss_alpha") or 0.0}


def _write_deepseek_balancing(a: GPTConfig) -> Values:
    by_sequence = "seq_aux_loss" in as_list(a.moe_router_load_balancing_type)
    return {"aux_loss_alpha": _balancing_weight(a), "seq_aux": by_sequence}


BALANCING = Translation(_read_balancing, lambda a: {"router_aux_loss_coef": _balancing_weight(a)})
DEEPSEEK_BALANCING = Translation(_read_deepseek_balancing, _write_deepseek_balancing)


def with_longer_context(c: Values, positions: int) -> Values:
    """Raise `max_position_embeddings`, unless the rotary scaling is worked out from it."""
    rope = c.get("rope_scaling") or c.get("rope_parameters") or {}
    is_yarn = rope.get("rope_type", rope.get("type")) == "yarn"
    if is_yarn and not (rope.get("factor") and rope.get("original_max_position_embeddings")):
        return c
    return c | {"max_position_embeddings": positions}


def note_differences(c: Values) -> None:
    """Where implementations of one config disagree with each other."""
    if "deepseek" in c["model_type"] and c["rms_norm_eps"] != 1e-6:
        log.info(
            f"The latents' norms have epsilon {c['rms_norm_eps']} here and always 1e-6 in transformers, "
            "so logits differ slightly. Verifying measures by how much; --norm-epsilon 1e-6 avoids it."
        )
    if c["model_type"] == "deepseek_v2" and c.get("norm_topk_prob"):
        log.info("norm_topk_prob has no effect on DeepSeek-V2 in transformers, and so none here.")
