"""Fields of Hugging Face's `config.json` that are no single flag: how to read each, and how to write it.

A writer writes the nearest that the family can say. Whether that is the same model is judged by reading it
back.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from megatron.core._base.errors import UserError
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer._features import uses_yarn
from megatron.core.transformer._settings.attention import window_of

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


def _read_heads(c: Values) -> Values:
    groups = c.get("num_key_value_heads") or c["num_attention_heads"]
    return {"group_query_attention": groups != c["num_attention_heads"], "num_query_groups": groups}


HEADS = Translation(_read_heads, lambda a: {"num_key_value_heads": a.num_query_groups})

_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN = ("original_max_position_embeddings", "beta_fast", "beta_slow")


def _read_rope(c: Values, is_latent: bool = False, may_be_partial: bool = False) -> Values:
    """Version 5 of `transformers` gathers all of it under `rope_parameters`."""
    rope: Values = {name: c[name] for name in ("rope_theta", "partial_rotary_factor") if name in c}
    rope = {**rope, **(c.get("rope_scaling") or c.get("rope_parameters") or {})}
    kind, share = rope.get("rope_type", rope.get("type", "default")), rope.get("partial_rotary_factor")
    if share is not None and not may_be_partial:
        require(rope, partial_rotary_factor=1.0)
    flags = {"position_embedding_type": "rope", "rotary_base": rope["rope_theta"]}
    flags["rotary_percent"] = 1.0 if share is None else share
    if kind == "default":
        return flags | ({"rope_type": "rope"} if is_latent else {})
    if kind == "yarn":
        chooses_yarn = "rope_type" if is_latent else "position_embedding_type"
        return flags | _read_yarn(rope, c) | {chooses_yarn: "yarn"}
    if kind == "linear" and not is_latent:
        return flags | {"rotary_seq_len_interpolation_factor": rope["factor"]}
    if kind == "llama3" and not is_latent:
        require(rope, **_LLAMA3)
        return flags | {"use_rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    kinds = "default and yarn" if is_latent else "default, linear, llama3 and yarn"
    raise UserError(f"rope_type = {kind!r} in rope_scaling or rope_parameters is not supported, only {kinds}")


def _read_yarn(rope: Values, c: Values) -> Values:
    require(rope, attention_factor=None)
    flags = {"original_max_position_embeddings": c["max_position_embeddings"]}
    flags["yarn_correction_range_round_to_int"] = bool(rope.get("truncate", True))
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
            if not a.yarn_correction_range_round_to_int:
                scaling["truncate"] = False
    elif a.use_rope_scaling:
        scaling = {"rope_type": "llama3", "factor": float(a.rope_scaling_factor), **_LLAMA3}
    elif a.rotary_seq_len_interpolation_factor:
        scaling = {"rope_type": "linear", "factor": float(a.rotary_seq_len_interpolation_factor)}
    return {"rope_theta": float(a.rotary_base), "rope_scaling": scaling}


def _write_partial_rope(a: GPTConfig) -> Values:
    return _write_rope(a) | {"partial_rotary_factor": a.rotary_percent}


def _read_counted_rope(c: Values) -> Values:
    """MiniMax counts the rotated channels. A share, if there is one, comes first."""
    share = {} if c.get("rotary_dim") is None else {"partial_rotary_factor": c["rotary_dim"] / c["head_dim"]}
    return _read_rope(share | c, may_be_partial=True)


def _write_counted_rope(a: GPTConfig) -> Values:
    return _write_partial_rope(a) | {"rotary_dim": int(a.kv_channels * a.rotary_percent)}


def _read_yarn_by_default(c: Values) -> Values:
    usual = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
    return _read_rope(c if c.get("rope_parameters") is not None else c | {"rope_parameters": usual})


def _write_yarn_by_default(a: GPTConfig) -> Values:
    written = _write_rope(a)
    return written | {"rope_scaling": written["rope_scaling"] or {"rope_type": "default"}}


ROPE = Translation(_read_rope, _write_rope)
YARN_BY_DEFAULT = Translation(_read_yarn_by_default, _write_yarn_by_default)
LATENT_ROPE = Translation(partial(_read_rope, is_latent=True), _write_rope)
PARTIAL_ROPE = Translation(partial(_read_rope, may_be_partial=True), _write_partial_rope)
COUNTED_ROPE = Translation(_read_counted_rope, _write_counted_rope)


def _read_window(c: Values) -> Values:
    """Theirs counts the token itself."""
    tokens = c.get("sliding_window") if c.get("use_sliding_window", True) else None
    if c["model_type"] == "mistral" and c.get("layer_types"):  # transformers runs it as a Ministral.
        return window_on_layers(tokens, [kind == "sliding_attention" for kind in c["layer_types"]])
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
    return window_on_layers(c["sliding_window"] if c["use_sliding_window"] else None, slides)


def window_on_layers(tokens: int | None, slides: list[bool]) -> Values:
    if not (tokens and any(slides)):
        return {}
    pattern = None if all(slides) else [int(has_window) for has_window in slides]
    return {"window_size": (tokens - 1, 0), "window_attn_skip_freq": pattern}


def layer_windows(a: GPTConfig) -> list[int | None]:
    """Give the tokens that each layer sees, its own included, or None for all."""
    reaches = (window_of(a, number)[0] for number in range(1, a.num_layers + 1))
    return [back + 1 if back >= 0 else None for back in reaches]


def _write_layer_windows(a: GPTConfig) -> Values:
    kinds = ["sliding_attention" if tokens else "full_attention" for tokens in layer_windows(a)]
    return SWITCHED_WINDOW.write(a) | {"layer_types": kinds}


LAYER_WINDOWS = Translation(_read_layer_windows, _write_layer_windows)


def _read_attention_types(c: Values) -> Values:
    if any(kind != 1 for kind in c.get("attn_type_list") or []):
        raise UserError("attn_type_list is supported only if every layer has full attention, which is 1")
    return {}


ONLY_FULL_ATTENTION = Translation(_read_attention_types, lambda a: {"attn_type_list": [1] * a.num_layers})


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


def _write_gpt2_activation(a: GPTConfig) -> Values:
    if a.squared_relu:
        return {"activation_function": "relu2"}
    return {"activation_function": "gelu_new" if a.bias_gelu_fusion else "gelu"}


GPT2_ACTIVATION = Translation(_read_gpt2_activation, _write_gpt2_activation)


def with_longer_context(c: Values, positions: int) -> Values:
    """Raise `max_position_embeddings`, unless the rotary scaling is worked out from it."""
    rope = c.get("rope_scaling") or c.get("rope_parameters") or {}
    is_yarn = rope.get("rope_type", rope.get("type")) == "yarn"
    if is_yarn and not (rope.get("factor") and rope.get("original_max_position_embeddings")):
        return c
    return c | {"max_position_embeddings": positions}
