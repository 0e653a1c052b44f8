"""Tiny `transformers` models, and the converter and a converted model as a user would call them."""

import json
import sys
import tempfile
from unittest import mock

import torch
from safetensors.torch import load_file

from megatron.core import dist_checkpointing, parallel_state
from megatron.core._base.sharding import placed_tensors
from megatron.core.models.gpt._builder import build_model
from megatron.training._checkpoint import inheritance, store
from megatron.training._checkpoint.sources import Source
from megatron.training._flags import validation
from support.trainer import run_here, words

_MODULES = tempfile.TemporaryDirectory()
"""Where transformers copies a folder's code, in place of the home folder."""
VOCABULARY = 99
TOKENS = torch.randint(VOCABULARY, (2, 24), generator=torch.Generator().manual_seed(1))
_LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GPT2 = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
_GPT2 |= {"bos_token_id": 1, "eos_token_id": 1}
_QWEN = _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_OLMOE = _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2}
_DEEPSEEK = _LLAMA | {
    "num_key_value_heads": 4,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 8,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
}
_GLM = _LLAMA | {"n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 8, "head_dim": 12}
_GLM |= {"routed_scaling_factor": 2.5}
_GROUPS = {"n_group": 4, "topk_group": 2}
_GPT_OSS = _LLAMA | {"num_local_experts": 6, "num_experts_per_tok": 3, "head_dim": 12, "sliding_window": 7}
_GPT_OSS |= {"swiglu_limit": 0.9, "max_position_embeddings": 96}
_HYBRID = _QWEN | {"shared_expert_intermediate_size": 20, "head_dim": 16, "max_position_embeddings": 96}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3}
_HYBRID |= {"linear_key_head_dim": 10, "linear_value_head_dim": 7, "full_attention_interval": 2}


def _rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **more}}


_YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
_LLAMA3 = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 8192, "rope_theta": 5e5}
CASES = {
    "gpt2": _GPT2,
    "gpt2-exact-untied": _GPT2 | {"activation_function": "gelu", "tie_word_embeddings": False, "n_inner": 48},
    "llama": _LLAMA | {"head_dim": 12},
    "llama-tied-biases": _LLAMA | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama-3": _LLAMA | {"max_position_embeddings": 16384} | _rope("llama3", **_LLAMA3),
    "llama-linear": _LLAMA | _rope("linear", factor=2.0),
    "mistral": _LLAMA | {"sliding_window": 5},
    "qwen2": _LLAMA,
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "mixtral-window": _LLAMA | {"num_local_experts": 4, "sliding_window": 7, "num_key_value_heads": 1},
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 20},
    "qwen2_moe-windows": _QWEN
    | {"shared_expert_intermediate_size": 20, "use_sliding_window": True, "sliding_window": 5},
    "qwen2_moe-renormalised": _QWEN
    | {"shared_expert_intermediate_size": 20, "norm_topk_prob": True, "decoder_sparse_step": 2},
    "qwen3_moe": _QWEN | {"head_dim": 12, "mlp_only_layers": [1]},
    "qwen3_moe-renormalised-yarn": _QWEN | {"norm_topk_prob": True} | _rope("yarn", **_YARN),
    "olmoe": _OLMOE,
    "olmoe-renormalised": _OLMOE | {"norm_topk_prob": True, "num_key_value_heads": 4},
    "deepseek_v2-lite": _DEEPSEEK
    | {"q_lora_rank": None}
    | _rope("yarn", **_YARN, mscale=0.707, mscale_all_dim=0.707),
    "deepseek_v2": _DEEPSEEK
    | _GROUPS
    | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0},
    "deepseek_v3": _DEEPSEEK | _GROUPS | _rope("yarn", **_YARN, mscale=1.0, mscale_all_dim=0.8, beta_fast=2),
    "deepseek_v3-top2": _DEEPSEEK | _GROUPS | {"num_experts_per_tok": 2, "first_k_dense_replace": 0},
    "deepseek_v3-ungrouped": _DEEPSEEK | {"n_group": 1, "topk_group": 1, "tie_word_embeddings": True},
    "qwen3": _LLAMA | {"head_dim": 12, "tie_word_embeddings": True},
    "qwen3-yarn": _LLAMA | {"head_dim": 12} | _rope("yarn", **_YARN, truncate=False),
    "qwen3-windows": _LLAMA
    | {"head_dim": 12, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "kimi_k2": _DEEPSEEK
    | {"n_group": 1, "topk_group": 1, "n_shared_experts": 1, "rms_norm_eps": 0.01}
    | _rope("yarn", **_YARN, mscale=1.0, mscale_all_dim=1.0, beta_fast=1.0, beta_slow=1.0),
    "glm4_moe": _GLM | {"attention_bias": True},
    "glm4_moe-normed": _GLM | _GROUPS | {"use_qk_norm": True} | _rope("yarn", **_YARN),
    "glm4_moe_lite": {name: value for name, value in _DEEPSEEK.items() if name != "first_k_dense_replace"}
    | {"num_hidden_layers": 3, "mlp_layer_types": ["sparse", "dense", "sparse"], "rms_norm_eps": 0.01},
    "minimax_m2": _LLAMA
    | {"num_local_experts": 6, "num_experts_per_tok": 3, "head_dim": 12, "rotary_dim": 4},
    "gpt_oss": _GPT_OSS | _rope("yarn", factor=4.0, original_max_position_embeddings=24, truncate=False),
    "gpt_oss-unscaled": _GPT_OSS | _rope("default") | {"layer_types": ["full_attention"] * 2},
    "qwen3_next": _HYBRID,
    "qwen3_next-dense-tied": _HYBRID
    | {"mlp_only_layers": [0], "norm_topk_prob": False, "tie_word_embeddings": True}
    | {"layer_types": ["full_attention", "linear_attention"]},
    "qwen3_5_moe_text": {name: value for name, value in _HYBRID.items() if name != "intermediate_size"},
}
"""The `model_type` is the name up to its first dash."""


def runs_as(kind):
    return "deepseek_v3" if kind == "kimi_k2" else kind


def save_tiny(case, folder, **changes):
    model = tiny(case, **changes)
    model.save_pretrained(folder)
    edit_json(folder / "config.json", model_type=case.partition("-")[0])
    return model


def tiny(case, **changes):
    """Every tensor is random, norms and biases too, and large enough for attention to be far from even."""
    from transformers import AutoConfig, AutoModelForCausalLM

    kind = runs_as(case.partition("-")[0])
    config = AutoConfig.for_model(kind, **json.loads(json.dumps(CASES[case] | changes)))
    with torch.random.fork_rng():
        model = AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        is_gain = tensor.ndim == 1 and name.endswith("weight")
        tensor.copy_(is_gain + 0.2 * torch.randn(tensor.shape, generator=generator))
        if name.endswith("A_log"):  # Or the state would be forgotten within a few tokens.
            tensor -= 3
    return model


def their_model(folder, dtype=torch.float32):
    """Loaded as the converter says. `folder` may be a name on the hub."""
    import transformers

    config, _ = transformers.PretrainedConfig.get_config_dict(folder)
    kind = config["model_type"]
    loader, more = transformers.AutoModelForCausalLM, {"trust_remote_code": kind == "megatron_moe"}
    if kind == "kimi_k2":
        loader, more = transformers.DeepseekV3ForCausalLM, {"model_type": "deepseek_v3"}
    own_path = mock.patch("sys.path", [*sys.path])  # It adds that folder, which later ranks would inherit.
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", _MODULES.name), own_path:
        model, report = loader.from_pretrained(folder, dtype=dtype, output_loading_info=True, **more)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert not (kind == "megatron_moe" and report["unexpected_keys"])
    return model


@torch.no_grad()
def their_logits(model, tokens=TOKENS):
    if not isinstance(model, torch.nn.Module):
        model = their_model(model)
    # Mapped from a file, weights lie at any multiple of 8 bytes, and MKL may round by their alignment.
    for weight in model.parameters():
        if weight.data_ptr() % 64:
            weight.data = weight.data.clone()
    return model(tokens).logits


def convert(source, target, *flags, check=True):
    run = run_here(["convert", *words("--load-dir", source, "--save-dir", target, *flags)])
    assert bool(run.status) != check, run.output
    return run.output


def refusal(source, target, *flags):
    """The message of a conversion that fails, having left nothing."""
    before = sorted(target.parent.iterdir())
    message = convert(source, target, *flags, check=False)
    assert sorted(target.parent.iterdir()) == before
    return message


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def safetensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_bitwise(got, expected):
    assert sorted(got) == sorted(expected)
    for name, tensor in expected.items():
        assert got[name].dtype == tensor.dtype and torch.equal(got[name], tensor), name


def loaded(root, *layout):
    """This rank's part of the checkpoint's model, through Megatron's API."""
    folder = store.find(root)
    args = validation.read(
        words("--skip-train --use-checkpoint-args --micro-batch-size 1 --load", root, *layout)
    )
    inheritance.adopt(args, Source(folder, only_weights=True))
    validation.validate(args)
    if layout:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            args.tensor_model_parallel_size, expert_model_parallel_size=args.expert_model_parallel_size
        )
    rows = dist_checkpointing.load_tensors_metadata(folder)["embedding.word_embeddings.weight"].shape[0]
    args.padded_vocab_size = rows + rows % args.tensor_model_parallel_size
    model = build_model(validation.model_config(args, rows)).eval()
    dist_checkpointing.load(model.sharded_state_dict(), folder)
    return model, rows


def weights_of(root):
    return {placed.key: placed.tensor.detach() for placed in placed_tensors(loaded(root)[0])}


@torch.no_grad()
def our_logits(root, *layout, tokens=TOKENS):
    model, rows = loaded(root, *layout)
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    return model(tokens, positions, None, runtime_gather_output=True)[..., :rows]


def import_gradients(case, tokens, folder):
    """Theirs are saved in place of the weights, and imported to get our names."""
    theirs = tiny(case)
    theirs(tokens, labels=tokens).loss.backward()
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained(folder / "gradients-hf")
    convert(folder / "gradients-hf", folder / "gradients", "--no-verify")
    return folder / "gradients"


def logits_in_layouts(jobs):
    return [our_logits(root, layout) for root, layout in jobs]
