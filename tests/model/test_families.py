"""Attention variants against the Hugging Face models that define them."""

import pytest
import torch
from model_runs import MLA, SWIGLU, TINY, call, make_batch, make_config, make_model, with_prefix

from support.reference import relative_error

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 1,
}
WIDE = {"head_dim": 64}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 4096}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 16,
    "v_head_dim": 6,
    "rms_norm_eps": 1e-6,
    "rope_parameters": YARN | {"mscale": 1.2, "mscale_all_dim": 0.7},
}
LATENT = MLA | {"num_query_groups": 4, "qk_pos_emb_head_dim": 16, "layernorm_epsilon": 1e-6}
LATENT |= {"rotary_scaling_factor": 4.0, "mscale": 1.2, "mscale_all_dim": 0.7}
FAMILIES = {  # Their model and settings; our config fields and model arguments.
    "llama 3": (
        "llama",
        WIDE | {"rope_parameters": LLAMA3},
        {"kv_channels": 64},
        {"rope_scaling": True, "rotary_base": 500000},
    ),
    "yarn": (
        "llama",
        WIDE | {"rope_parameters": YARN},
        {"kv_channels": 64, "rotary_scaling_factor": 4.0},
        {"position_embedding_type": "yarn"},
    ),
    "yarn, not rounded": (
        "llama",
        WIDE | {"rope_parameters": YARN | {"truncate": False}},
        {"kv_channels": 64, "rotary_scaling_factor": 4.0, "yarn_correction_range_round_to_int": False},
        {"position_embedding_type": "yarn"},
    ),
    "window": ("mistral", {"sliding_window": 8}, {"window_size": (7, 0)}, {}),
    "full-width norm": (
        "olmoe",
        {"num_experts": 2, "num_experts_per_tok": 1},
        {"qk_layernorm_full_width": True},
        {},
    ),
    "latent": ("deepseek_v3", DEEPSEEK | {"q_lora_rank": 16}, LATENT, {}),
    "latent, with its own epsilon": (
        "deepseek_v3",
        DEEPSEEK | {"q_lora_rank": 16, "rms_norm_eps": 0.1},
        LATENT | {"layernorm_epsilon": 0.1, "latent_layernorm_epsilon": 1e-6},
        {},
    ),
    "latent, direct queries": (
        "deepseek_v3",
        DEEPSEEK | {"q_lora_rank": None},
        LATENT | {"q_lora_rank": None},
        {},
    ),
}
NAMES = {
    "o_proj": "linear_proj",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "q_proj": "linear_q_proj",
    "q_a_proj": "linear_q_down_proj",
    "q_a_layernorm": "q_layernorm",
    "q_b_proj": "linear_q_up_proj",
    "kv_a_proj_with_mqa": "linear_kv_down_proj",
    "kv_a_layernorm": "kv_layernorm",
    "kv_b_proj": "linear_kv_up_proj",
}


def attention_state(theirs):
    state = {key.removesuffix(".weight"): weight for key, weight in theirs.items()}
    if "k_proj" in state:
        by_group = [state.pop(f"{part}_proj").unflatten(0, (2, -1)) for part in "qkv"]
        state["linear_qkv"] = torch.cat(by_group, dim=1).flatten(0, 1)
    return {f"{NAMES.get(key, key)}.weight": weight for key, weight in state.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_attention_equals_hugging_faces(family):
    kind, settings, fields, arguments = FAMILIES[family]
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        theirs = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(kind, **SIZES | settings)
        )
        for name, weight in theirs.named_parameters():
            weight.normal_("norm" in name, 0.2)
    config = make_config(
        **TINY | SWIGLU | {"num_layers": 1, "num_query_groups": 2, "normalization": "RMSNorm"} | fields
    )
    ours = make_model(config, **{"position_embedding_type": "rope"} | arguments)
    state, layer = theirs.state_dict(), ours.decoder.layers[0]
    ours.embedding.word_embeddings.load_state_dict(with_prefix(state, "embed_tokens."))
    layer.input_layernorm.load_state_dict(with_prefix(state, "layers.0.input_layernorm."))
    layer.self_attention.load_state_dict(attention_state(with_prefix(state, "layers.0.self_attn.")))
    outputs, batch = [], make_batch(length=100)
    for attention in (layer.self_attention, theirs.layers[0].self_attn):
        attention.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
    call(ours, batch)
    theirs(batch["tokens"])
    assert relative_error(outputs[0].transpose(0, 1), outputs[1]) < 2e-5
