"""Every family against `transformers`, in both directions."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from conversions import (
    CASES,
    TOKENS,
    assert_bitwise,
    convert,
    edit_json,
    import_gradients,
    loaded,
    logits_in_layouts,
    our_logits,
    refusal,
    runs_as,
    safetensors_in,
    save_tiny,
    their_logits,
    tiny,
    weights_of,
)
from safetensors.torch import save_file

from megatron._convert import verify, weight_files
from megatron.core import dist_checkpointing
from megatron.core.models._families import choice
from megatron.core.models._families.flags import config_of
from support.ranks import launch
from support.reference import relative_error

TOLERANCE = 2e-5


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    cases = {}
    for name in CASES:
        folder = tmp_path_factory.mktemp(name)
        original = save_tiny(name, folder / "hf")
        convert(folder / "hf", folder / "core", "--model-type GPT --loader hf --saver core")
        cases[name] = SimpleNamespace(hf=folder / "hf", core=folder / "core", logits=their_logits(original))
    return cases


def saved(folder, case, **changes):
    save_tiny(case, folder / "hf", **changes)
    return folder / "hf"


@pytest.mark.parametrize("name", CASES)
def test_logits_match_and_the_round_trip_is_bitwise(name, imported, tmp_path):
    case = imported[name]
    assert relative_error(our_logits(case.core), case.logits) < TOLERANCE
    convert(case.core, tmp_path / "back", "--loader core --saver hf")
    assert_bitwise(safetensors_in(tmp_path / "back"), safetensors_in(case.hf))
    assert torch.equal(their_logits(tmp_path / "back"), case.logits)
    assert json.loads((tmp_path / "back/config.json").read_text())["model_type"] == name.partition("-")[0]


@pytest.mark.parametrize("name", ["qwen3", "kimi_k2", "glm4_moe", "glm4_moe_lite", "minimax_m2"])
def test_gradients_match(name, imported, tmp_path):
    expected = dict(loaded(import_gradients(name, TOKENS, tmp_path))[0].named_parameters())
    ours, _ = loaded(imported[name].core)
    positions = torch.arange(TOKENS.shape[1]).expand_as(TOKENS)
    ours(TOKENS, positions, None, labels=TOKENS.roll(-1, 1))[:, :-1].mean().backward()
    for key, parameter in ours.named_parameters():
        assert relative_error(parameter.grad, expected[key].detach()) < 1e-4, key


@pytest.mark.parametrize("name", CASES)
def test_the_flags_alone_give_the_same_family_and_model(name, imported):
    """As after fine-tuning, when the original config is no longer at hand."""
    from transformers import AutoConfig, AutoModelForCausalLM

    case = imported[name]
    flags = dist_checkpointing.load_common_state_dict(case.core / "iter_0000000")["args"]
    tokenizer = "Qwen3_5Tokenizer" if name.startswith("qwen3_5") else None
    config = choice.choose(config_of(flags), None, lambda: tokenizer).config | {
        "vocab_size": flags["vocab_size"]
    }
    assert config["model_type"] == runs_as(name.partition("-")[0])
    config = AutoConfig.for_model(**config, bos_token_id=None, eos_token_id=None)
    assert torch.equal(
        their_logits(AutoModelForCausalLM.from_pretrained(case.hf, config=config)), case.logits
    )


def test_logits_match_under_tensor_and_expert_parallelism(imported):
    jobs = [(name, "--tensor-model-parallel-size 2") for name in CASES]
    jobs += [(name, "--expert-model-parallel-size 2") for name in CASES if "num_experts" in str(CASES[name])]
    jobs += [(name, "--expert-model-parallel-size 2") for name in CASES if "mixtral" in name]
    for results in launch(2, logits_in_layouts, [(imported[name].core, layout) for name, layout in jobs]):
        for (name, layout), logits in zip(jobs, results, strict=True):
            assert relative_error(logits, imported[name].logits) < TOLERANCE, (name, layout)


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "minimax_m2"])
def test_every_way_of_storing_the_weights_gives_the_same(name, imported, tmp_path):
    original, expected = tiny(name), weights_of(imported[name].core)
    original.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    original.save_pretrained(tmp_path / "fused", save_original_format=False)
    original.config.save_pretrained(tmp_path / "pickle")
    torch.save(safetensors_in(imported[name].hf), tmp_path / "pickle/pytorch_model.bin")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 3
    assert any(key.endswith("gate_up_proj") for key in safetensors_in(tmp_path / "fused"))
    for form in "shards", "fused", "pickle":
        convert(tmp_path / form, tmp_path / f"{form}-core", "--max-shard-size 0.01")
        assert_bitwise(weights_of(tmp_path / f"{form}-core"), expected)
    convert(tmp_path / "shards-core", tmp_path / "back", "--saver hf --max-shard-size 0.02")
    assert len(list(tmp_path.glob("back/*.safetensors"))) > 3
    assert torch.equal(their_logits(tmp_path / "back"), imported[name].logits)


def test_a_mistral_with_layer_types_has_its_window_on_those_layers(tmp_path):
    folder = saved(tmp_path, "mistral")
    edit_json(folder / "config.json", layer_types=["full_attention", "sliding_attention"])
    assert "verified" in convert(folder, tmp_path / "core")


def test_gpt2_as_published_has_no_prefix_and_mask_buffers(imported, tmp_path):
    folder = saved(tmp_path, "gpt2")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in safetensors_in(folder).items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 32, 32)}, folder / "model.safetensors")
    convert(folder, tmp_path / "core")
    assert_bitwise(weights_of(tmp_path / "core"), weights_of(imported["gpt2"].core))


def test_the_expert_bias_stays_fp32_in_a_16_bit_model(imported, tmp_path):
    original = safetensors_in(imported["deepseek_v3"].hf)
    convert(imported["deepseek_v3"].hf, tmp_path / "core", "--bf16 --verify")
    convert(tmp_path / "core", tmp_path / "back", "--saver hf")
    rounded = {k: v if k.endswith("e_score_correction_bias") else v.bfloat16() for k, v in original.items()}
    assert any(tensor.dtype == torch.float32 for tensor in rounded.values())
    assert_bitwise(safetensors_in(tmp_path / "back"), rounded)
    assert json.loads((tmp_path / "back/config.json").read_text())["dtype"] == "bfloat16"


def prediction_layer(tensors):
    """A third layer, as published models have one."""
    generator = torch.Generator().manual_seed(2)
    extra = {k.replace("layers.1.", "layers.2."): v * 2 for k, v in tensors.items() if "layers.1." in k}
    shapes = {"enorm": (32,), "hnorm": (32,), "shared_head.norm": (32,), "eh_proj": (32, 64)}
    extra |= {f"model.layers.2.{k}.weight": torch.randn(v, generator=generator) for k, v in shapes.items()}
    extra["model.layers.2.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    extra["model.layers.2.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    return extra


@pytest.mark.parametrize("tables", ["copied", "absent", "its own"])
def test_glms_prediction_layer_comes_back_or_is_left_out_with_a_note(tables, tmp_path):
    folder = saved(tmp_path, "glm4_moe")
    tensors = safetensors_in(folder)
    extra = prediction_layer(tensors)
    if tables == "absent":
        del extra["model.layers.2.embed_tokens.weight"], extra["model.layers.2.shared_head.head.weight"]
    elif tables == "its own":
        extra["model.layers.2.embed_tokens.weight"] += 1
    save_file(tensors | extra, folder / "model.safetensors")
    assert ("left out" in convert(folder, tmp_path / "core")) == (tables == "its own")
    convert(tmp_path / "core", tmp_path / "back", "--saver hf --no-verify")
    assert_bitwise(safetensors_in(tmp_path / "back"), tensors if tables == "its own" else tensors | extra)


def test_deepseek_v3_as_published_has_fp8_blocks_and_a_prediction_layer(tmp_path):
    folder = saved(tmp_path, "deepseek_v3")
    tensors = safetensors_in(folder)
    extra = prediction_layer(tensors)
    name, scales = "model.layers.0.mlp.up_proj.weight", torch.tensor([[1.0, 2], [4, 8], [0.5, 0.25]])
    small = tensors[name].to(torch.float8_e4m3fn)
    save_file(tensors | extra | {name: small, f"{name}_scale_inv": scales}, folder / "model.safetensors")
    edit_json(
        folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]}
    )
    convert(folder, tmp_path / "core")
    ours = weights_of(tmp_path / "core")
    assert torch.equal(
        ours["mtp.layers.0.final_layernorm.weight"], extra["model.layers.2.shared_head.norm.weight"]
    )
    convert(tmp_path / "core", tmp_path / "back", "--saver hf")
    restored = (small.float() * torch.kron(scales, torch.ones(16, 16))[:40]).bfloat16()
    assert_bitwise(safetensors_in(tmp_path / "back"), tensors | extra | {name: restored.float()})
    assert "quantization_config" not in (tmp_path / "back/config.json").read_text()


def in_fp8(folder):
    """Quantises every projection, in blocks that do not divide it. Returns the weights that this leaves."""
    stored, meant, generator = {}, {}, torch.Generator().manual_seed(3)
    for name, tensor in safetensors_in(folder).items():
        stored[name] = meant[name] = tensor
        if ("_proj" in name or ".experts." in name) and tensor.ndim == 2:
            rows, columns = tensor.shape
            scales = 0.5 + torch.rand(-(-rows // 16), -(-columns // 12), generator=generator)
            stored[name], stored[f"{name}_scale_inv"] = tensor.to(torch.float8_e4m3fn), scales
            factors = torch.kron(scales, torch.ones(16, 12))[:rows, :columns]
            meant[name] = (stored[name].float() * factors).bfloat16().float()
    save_file(stored, folder / "model.safetensors")
    fp8 = {"quant_method": "fp8", "weight_block_size": [16, 12]}
    edit_json(folder / "config.json", quantization_config=fp8)
    return meant


@pytest.mark.parametrize("case", ["deepseek_v3", "qwen3_moe", "kimi_k2", "minimax_m2"])
def test_fp8_is_verified_alike_with_and_without_a_gpu(case, tmp_path, monkeypatch):
    folder = saved(tmp_path, case)
    plain = shutil.copytree(folder, tmp_path / "plain")
    save_file(in_fp8(folder), plain / "model.safetensors")
    assert "verified: " in convert(folder, tmp_path / "core", "--verify")  # The path has the bare word.
    expected = verify.of_hugging_face(plain, TOKENS)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert torch.equal(verify.of_hugging_face(folder, TOKENS), expected)


def test_verifying_notices_fp8_blocks_that_were_given_the_wrong_scales(tmp_path, monkeypatch):
    folder, dequantised = saved(tmp_path, "llama"), weight_files._dequantised
    in_fp8(folder)

    def mirrored(name, weight, scales, block):
        return dequantised(
            name, weight, weight_files.Entry(scales.shape, lambda: scales.read().flip(1)), block
        )

    monkeypatch.setattr(weight_files, "_dequantised", mirrored)
    assert "Verifying failed" in refusal(folder, tmp_path / "core", "--verify")


@pytest.mark.parametrize(
    ("scales", "named"),
    [(None, "has no scales"), ((2, 2), "(2, 2), not (3, 2)"), ((5, 4), "(5, 4), not (3, 2)")],
)
def test_fp8_without_a_scale_for_each_block_is_refused(scales, named, tmp_path):
    folder, name = saved(tmp_path, "llama"), "model.layers.0.mlp.up_proj.weight"
    tensors = safetensors_in(folder)
    tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    if scales:
        tensors[f"{name}_scale_inv"] = torch.ones(scales)
    save_file(tensors, folder / "model.safetensors")
    fp8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    edit_json(folder / "config.json", quantization_config=fp8)
    message = refusal(folder, tmp_path / "core")
    assert name in message and named in message


def test_a_weight_that_fp16_would_make_infinite_is_refused(tmp_path):
    original = tiny("llama").bfloat16()
    original.model.norm.weight.data[0] = 2**16
    original.save_pretrained(tmp_path / "hf")
    assert "beyond the range" in refusal(tmp_path / "hf", tmp_path / "core", "--fp16")


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("llama", {"model_type": "falcon"}, "'falcon'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ("llama", {"rope_scaling": "linear"}, "impossible value"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"hidden_size": "wide"}, "wrong type"),
        ("llama", {"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight has no place"),
        ("llama", {"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ("llama", {"intermediate_size": 48}, "has shape (40, 32), not (48, 32)"),
        ("llama", {"tie_word_embeddings": True}, "lm_head.weight"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("mixtral", {"num_local_experts": 2}, "experts.2.w1.weight has no place"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("deepseek_v3", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("kimi_k2", {"quantization_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ("glm4_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func"),
        ("glm4_moe_lite", {"rope_interleave": False}, "rope_interleave"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense", "hash", "sparse"]}, "mlp_layer_types"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list"),
        ("minimax_m2", {"shared_intermediate_size": 8}, "shared_intermediate_size"),
        ("minimax_m2", {"num_experts_per_tok": 1}, "num_experts_per_tok"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("gpt_oss", {"attention_bias": False}, "attention_bias"),
        ("gpt_oss", {"layer_types": ["chunked_attention", "full_attention"]}, "layer_types"),
        ("gpt_oss", {"num_local_experts": 4}, "gate_up_proj_bias[4] has no place"),
        ("qwen3_next", {"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config"),
        ("qwen3_next", {"layer_types": ["linear_attention"]}, "layer_types"),
        ("qwen3_next", {"attention_bias": True}, "attention_bias"),
        ("qwen3_5_moe_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_moe_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}, "mlp_only_layers"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(name, change, named, imported, tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/model.safetensors").symlink_to(imported[name].hf / "model.safetensors")
    config = json.loads((imported[name].hf / "config.json").read_text())
    (tmp_path / "hf/config.json").write_text(json.dumps(config | change))
    assert named in refusal(tmp_path / "hf", tmp_path / "core")
