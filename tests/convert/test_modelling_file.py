"""Models that fit no published family, in `transformers` with the file that their export carries."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
from conversions import (
    TOKENS,
    VOCABULARY,
    assert_bitwise,
    convert,
    edit_json,
    our_logits,
    refusal,
    safetensors_in,
    their_logits,
    their_model,
    weights_of,
)
from safetensors.torch import save_file

from megatron._convert import hugging_face, native
from megatron._convert.model import Model
from megatron._convert.tokenizer import Tokenizer
from megatron.core._base.errors import ConfigError, UserError
from megatron.core._base.options import options
from megatron.core._base.roles import OF_THE_MODEL
from megatron.core.models._families import choice, own
from megatron.core.models._families.flags import config_of
from megatron.core.models.gpt._config import GPTConfig
from support.reference import relative_error
from support.trainer import MOCK, MOE, TINY, pretrain_each

TOLERANCE = 2e-5
SIZES = {"num_layers": 3, "hidden_size": 24, "num_attention_heads": 4, "ffn_hidden_size": 20}
SIZES |= {
    "max_position_embeddings": 40,
    "moe_ffn_hidden_size": 10,
    "hidden_dropout": 0,
    "attention_dropout": 0,
}
LATENT = {"multi_latent_attention": True, "kv_lora_rank": 10, "qk_head_dim": 6, "v_head_dim": 5}
LATENT |= {"qk_pos_emb_head_dim": 8}
SINKHORN = {"num_moe_experts": 8, "moe_router_load_balancing_type": "sinkhorn"}
YARN = {"rotary_scaling_factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 4.0}
YARN |= {"beta_slow": 0.5, "mscale": 0.9, "mscale_all_dim": 0.6}
GROUPS = {"moe_router_num_groups": 4, "moe_router_group_topk": 2}
MUP = {"use_mup": True, "mup_base_hidden_size": 16, "mup_embedding_mult": 1.5}
QUANTILES = {"num_moe_experts": 8, "moe_router_load_balancing_type": "quantile_balancing"}
CLAMPED = {"glu_linear_offset": 1.0, "activation_func_clamp_value": 0.8}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3}
LINEAR |= {"linear_key_head_dim": 7, "linear_value_head_dim": 5, "experimental_attention_variant": "gdn"}


def either(**flags):
    return [{}, flags]


def one_of(name, *values):
    return [{name: value} for value in values]


ATTENTION = [
    [{}, {"group_query_attention": True, "num_query_groups": 2}, {"group_query_attention": True}],
    one_of("kv_channels", 8, 12),
    either(add_qkv_bias=True),
    either(attention_output_gate=True),
    [{}, {"qk_layernorm": True}, {"qk_layernorm_full_width": True}],
    either(rotary_interleaved=True),
    [
        *one_of("position_embedding_type", "learned_absolute", "none", "rope"),
        {"position_embedding_type": "yarn", **YARN},
        {"position_embedding_type": "rope", "rotary_seq_len_interpolation_factor": 2.0},
        {"position_embedding_type": "rope", "use_rope_scaling": True, "rope_scaling_factor": 4.0}
        | {"rotary_base": 1e5},
    ],
]
LATENT_ATTENTION = [
    [LATENT],
    either(q_lora_rank=14),
    [{}, {"qk_layernorm": True}, {"qk_layernorm": True, "latent_layernorm_epsilon": 0.1}],
    [{"rope_type": "rope"}, {"rope_type": "rope", **YARN}, YARN],
    one_of("position_embedding_type", "learned_absolute", "none", "rope"),
]
TOP_K = [
    [{"num_moe_experts": 8}, QUANTILES],
    one_of("moe_router_score_function", "softmax", "softmax", "sigmoid", "sqrtsoftplus"),
    either(moe_router_pre_softmax=True),
    either(moe_router_enable_expert_bias=True),
    either(moe_router_topk_scaling_factor=2.5),
    [{}, GROUPS, GROUPS | {"moe_router_group_score_topk": 2}],
]
EXPERTS = [
    one_of("moe_router_topk", 1, 2, 3),
    one_of("moe_layer_freq", 1, 2, [0, 1, 1]),
    one_of("moe_router_dtype", None, "fp32", "fp64"),
    either(moe_latent_size=9),
    [{}, *({"moe_shared_expert_intermediate_size": 14, "moe_shared_expert_gate": g} for g in (False, True))],
]
ANY_MODEL = [
    one_of("normalization", "LayerNorm", "RMSNorm"),
    one_of("layernorm_epsilon", 1e-5, 0.01),
    either(layernorm_zero_centered_gamma=True),
    [
        {},
        {"bias_gelu_fusion": False},
        {"swiglu": True},
        {"squared_relu": True},
        {"quick_geglu": True},
        {"swiglu": True} | CLAMPED,
        {"quick_geglu": True} | CLAMPED,
    ],
    one_of("softmax_type", "vanilla", "learnable", "off-by-one"),
    [{}, {}, LINEAR | {"linear_attention_freq": 3}, LINEAR | {"linear_attention_freq": [0, 1, 1]}],
    either(add_bias_linear=False),
    either(untie_embeddings_and_output_weights=True),
    either(fp32_residual_connection=True),
    either(rotary_percent=0.5),
    either(rotary_base=50.0),
    either(yarn_correction_range_round_to_int=False),
    [{}, {}, {"window_size": (5, 0)}, {"window_size": (3, 0), "window_attn_skip_freq": 2}],
    [{}, {}, {"mtp_num_layers": 1}],
    [{}, {}, MUP, MUP | {"mup_output_mult": 0.5, "mup_base_head_dim": 2.0, "mup_attn_scale_power": 0.75}],
]


def drawn(seed):
    """The kinds of attention, positions and MLP take turns, and all else is drawn until the flags agree."""
    lottery = random.Random(seed)
    attention = LATENT_ATTENTION if seed % 3 == 0 else ATTENTION
    mlp = [[], TOP_K + EXPERTS, [[SINKHORN], *EXPERTS], TOP_K + EXPERTS, TOP_K + EXPERTS][seed % 5]
    for _ in range(100):
        flags = dict(SIZES)
        for alternatives in ANY_MODEL + attention + mlp:
            is_positions = alternatives is ATTENTION[-1]
            flags |= (
                alternatives[seed // 3 % len(alternatives)] if is_positions else lottery.choice(alternatives)
            )
        try:
            return config_of(flags)
        except ConfigError:
            continue
    raise AssertionError("no flags agree")


def checkpoint(config, folder):
    """Every tensor is random: norms, biases and offsets too."""
    model, generator = Model(config, VOCABULARY, None, Tokenizer(size=VOCABULARY)), torch.Generator()
    generator.manual_seed(0)
    weights = {}
    for part, shape in model.shapes.items():
        is_gain = part.key.endswith("norm.weight") and not config.layernorm_zero_centered_gamma
        weights[part] = is_gain + 0.2 * torch.randn(shape, generator=generator)
        if part.key.endswith("A_log"):  # Or the state would be forgotten within a few tokens.
            weights[part] -= 3
    native.save(replace(model, read=weights.get), folder, 10**8)
    return folder


@torch.no_grad()
def assert_the_cache_and_padding_change_nothing(model, expected):
    mask = torch.ones_like(TOKENS)
    mask[0, :7] = 0
    padded = torch.stack([TOKENS[0].roll(7), TOKENS[1]])
    first = model(padded[:, :15], mask[:, :15])
    rest = model(padded[:, 15:], mask, past_key_values=first.past_key_values)
    logits = torch.cat([first.logits, rest.logits], 1)
    assert relative_error(logits[0, 7:], expected[0, :-7]) < TOLERANCE
    assert relative_error(logits[1], expected[1]) < TOLERANCE


SEEDS = range(24)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=pytest.mark.more if n in SEEDS else pytest.mark.slow) for n in range(200)]
)
def test_a_random_model_keeps_its_logits_and_comes_back_bit_for_bit(seed, tmp_path):
    core = checkpoint(drawn(seed), tmp_path / "core")
    assert "verified" in convert(core, tmp_path / "hf", "--saver hf")
    model, expected = their_model(tmp_path / "hf"), our_logits(core)
    assert relative_error(their_logits(model), expected) < TOLERANCE
    if model.config.model_type == own.KIND:
        assert_the_cache_and_padding_change_nothing(model, expected)
        convert(tmp_path / "hf", tmp_path / "back", "--no-verify")
        assert_bitwise(weights_of(tmp_path / "back"), weights_of(core))
        assert torch.equal(our_logits(tmp_path / "back"), expected)


def test_the_random_models_use_every_flag_of_the_modelling_file():
    exports = [choice.choose(drawn(seed), None, lambda: False) for seed in SEEDS]
    configs = [export.ours for export in exports if export.kind == own.KIND]
    assert len(configs) >= 20
    for field, declared in options(GPTConfig):
        if declared.role in OF_THE_MODEL and field.name in own.FAMILY.flags:
            values = {repr(getattr(c, field.name)) for c in configs if declared.is_read(c)}
            assert values - {repr(field.default)}, field.name
        if declared.choices and field.name in own.FAMILY.flags and declared.role in OF_THE_MODEL:
            assert field.name in own._CHOICES
    assert any(c.moe_router_load_balancing_type == "quantile_balancing" for c in configs)
    assert {c.softmax_type for c in configs} == set(own._CHOICES["softmax_type"])


def test_a_flag_or_a_word_that_the_file_lacks_is_refused(monkeypatch):
    config = config_of(SIZES | SINKHORN | {"layernorm_zero_centered_gamma": True})
    with pytest.raises(UserError, match="has no --moe-router-force-load-balancing"):
        choice.choose(replace(config, moe_router_force_load_balancing=True), None, lambda: False)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="has no --apply-layernorm-1p"):
        patch.delitem(own.FAMILY.flags, "layernorm_zero_centered_gamma")
        choice.choose(config, None, lambda: False)
    monkeypatch.setitem(own._CHOICES, "moe_router_load_balancing_type", ("none",))
    with pytest.raises(UserError, match="sinkhorn"):
        choice.choose(config, None, lambda: False)


def test_a_dense_model_is_never_a_family_with_experts():
    llama = {"swiglu": True, "add_bias_linear": False, "normalization": "RMSNorm"}
    config = config_of(SIZES | llama | {"position_embedding_type": "rope", "qk_layernorm_full_width": True})
    assert choice.choose(config, None, lambda: False).kind == own.KIND


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Tied, with learned positions, a window, sinks, DeltaNet, Sinkhorn's offsets and MTP."""
    folder = tmp_path_factory.mktemp("own")
    flags = SIZES | SINKHORN | {"window_size": (9, 0), "fp32_residual_connection": True, "mtp_num_layers": 1}
    flags |= LINEAR | {"linear_attention_freq": [1, 0, 0], "softmax_type": "learnable"}
    convert(checkpoint(config_of(flags), folder / "core"), folder / "hf", "--saver hf")
    return folder


@pytest.mark.more
def test_generating_with_any_cache_is_greedy_decoding_of_each_prompt_alone(exported):
    model, prompts = their_model(exported / "hf"), [TOKENS[0, :3], TOKENS[1, :8]]
    expected = []
    for tokens in prompts:
        for _ in range(8):
            tokens = torch.cat([tokens, their_logits(model, tokens[None])[0, -1:].argmax(-1)])
        expected.append(tokens[-8:].tolist())
    batch = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, "left")
    inputs = {"input_ids": batch.clamp(min=0), "attention_mask": (batch >= 0).long()}
    inputs |= {"max_new_tokens": 8, "eos_token_id": None, "pad_token_id": 0}
    for how in {}, {"use_cache": False}, {"cache_implementation": "static"}:
        assert model.generate(**inputs, **how)[:, -8:].tolist() == expected, how
    beams = [model.generate(**inputs, num_beams=2, use_cache=cached) for cached in (True, False)]
    assert torch.equal(*beams)
    repeating = TOKENS[:1, :4].repeat(1, 3)  # Guesses from the prompt are wrong, and are taken back.
    guessed = [
        model.generate(repeating, max_new_tokens=12, eos_token_id=None, prompt_lookup_num_tokens=n)
        for n in (3, None)
    ]
    assert torch.equal(*guessed)


def test_linear_attention_carries_its_state_across_chunks_and_skips_no_tokens(tmp_path):
    flags = SIZES | LINEAR | {"linear_attention_freq": [1, 1, 1], "max_position_embeddings": 150}
    core, tokens = checkpoint(config_of(flags), tmp_path / "core"), TOKENS.repeat(1, 6)
    convert(core, tmp_path / "hf", "--saver hf --no-verify")
    model = their_model(tmp_path / "hf")
    assert relative_error(their_logits(model, tokens), our_logits(core, tokens=tokens)) < TOLERANCE
    with pytest.raises(ValueError, match="cannot skip tokens"):
        model(TOKENS, torch.arange(24).expand(2, -1) != 9)


def test_in_bf16_the_thresholds_of_quantile_balancing_stay_fp32(tmp_path):
    core = checkpoint(config_of(SIZES | QUANTILES), tmp_path / "core")
    convert(core, tmp_path / "hf", "--saver hf --bf16")
    model, name = their_model(tmp_path / "hf", "auto"), "layers.0.mlp.router.qb_beta"
    assert model.dtype == torch.bfloat16
    assert torch.equal(model.model.get_buffer(name), weights_of(core)[f"decoder.{name}"])


def test_it_trains_on_labels_and_keeps_packed_documents_apart(exported):
    model, logits = their_model(exported / "hf").train(), our_logits(exported / "core")
    labels = TOKENS.masked_fill(torch.arange(24) < 5, -100)
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
    gradients = []
    for recompute in model.activation_checkpointing_disable, model.activation_checkpointing_enable:
        recompute()
        loss = model(TOKENS, labels=labels).loss
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients)
    packed = model(TOKENS.view(1, -1), position_ids=torch.arange(24).repeat(1, 2), output_hidden_states=True)
    assert relative_error(packed.logits.detach().view(logits.shape), logits) < TOLERANCE
    assert len(packed.hidden_states) == 4


def test_in_bf16_the_offsets_and_the_residual_stream_stay_fp32(exported, tmp_path):
    convert(exported / "core", tmp_path / "hf", "--saver hf --bf16")
    model = their_model(tmp_path / "hf", "auto")
    name = "layers.0.mlp.router.sinkhorn_offsets"
    assert torch.equal(model.model.get_buffer(name), weights_of(exported / "core")[f"decoder.{name}"])
    output = model(TOKENS, output_hidden_states=True)
    assert (output.logits.dtype, output.hidden_states[1].dtype) == (torch.bfloat16, torch.float32)
    errors = (output.logits - our_logits(exported / "core")).abs()
    assert errors.median() < 0.02 * output.logits.std()  # Rounding sends a few tokens to other experts.


def test_what_transformers_saves_of_it_loads_again_and_imports(exported, tmp_path):
    model = their_model(exported / "hf")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path / "again")
    again = their_model(tmp_path / "again")
    assert_bitwise(again.state_dict(), model.state_dict())
    assert relative_error(their_logits(again), their_logits(model)) < TOLERANCE
    assert "warning" not in convert(tmp_path / "again", tmp_path / "core")
    assert torch.equal(our_logits(tmp_path / "core"), our_logits(exported / "core"))


def test_an_import_runs_no_code_of_the_folder_and_passes_over_no_setting(exported, tmp_path):
    folder, name = shutil.copytree(exported / "hf", tmp_path / "hf"), hugging_face.MODELLING_FILE.name
    (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    output = convert(folder, tmp_path / "core", "--trust-remote-code")
    assert "verified" in output and "is not run" in output and not (tmp_path / "ran").exists()
    convert(tmp_path / "core", tmp_path / "back", "--saver hf")
    for file in name, "config.json", "model.safetensors":
        assert (tmp_path / "back" / file).read_bytes() == (exported / "hf" / file).read_bytes()
    in_use = json.loads((folder / "config.json").read_text())["settings_in_use"]
    edit_json(folder / "config.json", settings_in_use=[*in_use, "newer_setting"])
    assert "newer_setting" in refusal(folder, tmp_path / "none")
    edit_json(folder / "config.json", settings_in_use=in_use)
    weights = {key: x.clone() for key, x in safetensors_in(folder).items() if "sinkhorn" not in key}
    save_file(weights, folder / "model.safetensors")
    assert "sinkhorn_offsets is missing" in refusal(folder, tmp_path / "none")


def test_a_run_says_at_its_start_what_the_converter_then_does(tmp_path):
    own_router = "--moe-router-class megatron.core.transformer.moe.router:TopKRouter"
    cases = {
        "--num-experts 4 --moe-router-load-balancing-type sinkhorn": ("a modelling file", "verified"),
        f"{MOE} --moe-expert-capacity-factor 1": ("only with --dropless", "Add --dropless"),
        f"{MOE} --moe-router-force-load-balancing": ("none.", "error: No Hugging Face family"),
        f"{MOE} {own_router}": ("none, as the model has code of your own", "code of your own"),
    }
    commands = [
        (TINY, MOCK, flags, "--train-iters 1 --save", tmp_path / str(n)) for n, flags in enumerate(cases)
    ]
    for number, (run, (said, done)) in enumerate(zip(pretrain_each(commands), cases.values(), strict=True)):
        (line,) = (line for line in run.output.splitlines() if line.startswith("export:"))
        assert said in line
        attempt = convert if done == "verified" else refusal
        assert done in attempt(tmp_path / str(number), tmp_path / f"{number}-hf", "--saver hf")
