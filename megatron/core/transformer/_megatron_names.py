"""Other names that Megatron has for our weights. `load_state_dict` and the converter both read these."""

from typing import Any

IN_A_LAYER = {
    # Transformer Engine keeps a norm inside the linear layer that follows it.
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "self_attention.in_proj.layer_norm_": "input_layernorm.",
    "self_attention.linear_q_up_proj.layer_norm_": "self_attention.q_layernorm.",
    "self_attention.linear_kv_up_proj.layer_norm_": "self_attention.kv_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}
IN_A_PREDICTION_LAYER = {"transformer_layer.": "mtp_model_layer."}


def rename_keys(state_dict: dict[str, Any], prefix: str, names: dict[str, str]) -> None:
    """Under `prefix`, make the keys that begin with one of `names` begin with its value instead."""
    for theirs, ours in names.items():
        for key in [key for key in state_dict if key.startswith(prefix + theirs)]:
            state_dict[prefix + ours + key.removeprefix(prefix + theirs)] = state_dict.pop(key)


def our_name(name: str) -> str:
    """Translate the name that a weight has in a whole model."""
    for theirs, ours in (IN_A_LAYER | IN_A_PREDICTION_LAYER).items():
        name = name.replace(f".{theirs}", f".{ours}")
    return name
