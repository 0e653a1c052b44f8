"""Fields of `config.json` for the families whose layers take turns in their kind of attention."""

from megatron.core._base.errors import UserError
from megatron.core.models._families import fields
from megatron.core.models._families.fields import Translation, Values
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer._features import linear_layers


def layers_with(kind: str, c: Values) -> list[bool]:
    """Read `layer_types`, in which the other layers must have full attention."""
    kinds = c["layer_types"]
    if len(kinds) != c["num_hidden_layers"] or not set(kinds) <= {kind, "full_attention"}:
        raise UserError(f"layer_types must give {kind} or full_attention for each layer")
    return [entry == kind for entry in kinds]


def _read_linear_layers(c: Values) -> Values:
    if c.get("layer_types") is None:
        return {"linear_attention_freq": c.get("full_attention_interval", 4)}
    return {"linear_attention_freq": [int(is_linear) for is_linear in layers_with("linear_attention", c)]}


def _write_linear_layers(a: GPTConfig) -> Values:
    return {"layer_types": ["linear_attention" if x else "full_attention" for x in linear_layers(a)]}


LINEAR_LAYERS = Translation(_read_linear_layers, _write_linear_layers)
LINEAR_SIZES = {
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
"""They have the same names on both sides. These are the defaults of `transformers`."""


def _read_alternating_windows(c: Values) -> Values:
    slides = [layer % 2 == 0 for layer in range(c["num_hidden_layers"])]
    if c.get("layer_types") is not None:
        slides = layers_with("sliding_attention", c)
    return fields.window_on_layers(c["sliding_window"], slides)


def _write_alternating_windows(a: GPTConfig) -> Values:
    """`transformers` needs a size even if no layer has the window."""
    written = fields.LAYER_WINDOWS.write(a)
    return {"layer_types": written["layer_types"], "sliding_window": written["sliding_window"] or 128}


ALTERNATING_WINDOWS = Translation(_read_alternating_windows, _write_alternating_windows)
