"""Sinks, alternating windows and the output gate, in a model."""

from collections import defaultdict

import pytest
import torch
from model_runs import MLA, ROPE, TINY, call, make_batch, make_config, make_model
from torch.testing import assert_close

from megatron.core._base.errors import ConfigError, UserError
from megatron.core._kernels._proof.attention import AttentionCase
from megatron.core.models.gpt._builder import build_model
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.models.gpt._flops import flops_per_token
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import _kernel_cases, build_module
from megatron.core.transformer._costs.cost import FLOPS, cost_of
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.training._plan.weights import Inventory
from support.attention_cases import dense_attention, outside_window
from support.reference import relative_error

LENGTH, GROUPS = 100, 2
SIZES = {"hidden_size": 32, "num_attention_heads": 6, "num_key_value_heads": GROUPS, "head_dim": 16}
SMALL = {"vocab_size": 64, "num_hidden_layers": 2, "intermediate_size": 8, "num_experts_per_tok": 1}
OURS = TINY | {
    "num_attention_heads": 6,
    "num_query_groups": GROUPS,
    "kv_channels": 16,
    "normalization": "RMSNorm",
}
YARN = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0, "original_max_position_embeddings": 4096}
FAMILIES = {  # Their settings; our config fields and model arguments.
    "gpt_oss": (
        {"sliding_window": 9, "num_local_experts": 2, "rope_parameters": YARN | {"truncate": False}},
        {
            "softmax_type": "learnable",
            "window_size": (8, 0),
            "window_attn_skip_freq": 2,
            "rotary_scaling_factor": 32.0,
            "yarn_correction_range_round_to_int": False,
        },
        {"position_embedding_type": "yarn", "rotary_base": 150000},
    ),
    "qwen3_next": (
        {"layer_types": ["full_attention"] * 2, "mlp_only_layers": [0, 1], "rms_norm_eps": 1e-5},
        {
            "attention_output_gate": True,
            "qk_layernorm": True,
            "layernorm_zero_centered_gamma": True,
            "add_bias_linear": False,
        },
        ROPE | {"rotary_percent": 0.25},
    ),
}
NAMES = {
    "o_proj": "linear_proj",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "sinks": "core_attention.softmax_offset",
}


def as_ours(theirs, is_gated):
    state = {}
    for kind in [kind for kind in ("weight", "bias") if f"q_proj.{kind}" in theirs]:
        parts = [theirs.pop(f"{part}_proj.{kind}") for part in "qkv"]
        if is_gated:  # Each of their heads is its query, then its gate.
            parts[:1] = (half.flatten(0, 1) for half in parts[0].unflatten(0, (-1, 2, 16)).unbind(1))
        by_group = [part.unflatten(0, (GROUPS, -1)) for part in parts]
        state[f"linear_qkv.{kind}"] = torch.cat(by_group, 1).flatten(0, 1)
    for key, tensor in theirs.items():
        name, dot, kind = key.partition(".")
        state[NAMES[name] + dot + kind] = tensor
    return state


@pytest.mark.parametrize("family", FAMILIES)
def test_each_layers_attention_and_its_gradients_equal_hugging_faces(family):
    transformers = pytest.importorskip("transformers")
    settings, fields, arguments = FAMILIES[family]
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES | SMALL | settings)
        theirs = transformers.AutoModel.from_config(config, attn_implementation="eager")
        for name, weight in theirs.named_parameters():
            weight.normal_(0, 2 if "sinks" in name else 0.2)
        upstream = torch.randn(2, LENGTH, 32)
    ours, calls = make_model(make_config(**OURS | fields), **arguments), []
    for layer in theirs.layers:
        layer.self_attn.register_forward_hook(
            lambda module, _, inputs, output: calls.append((module, inputs["hidden_states"], output[0])),
            with_kwargs=True,
        )
    theirs(make_batch(length=LENGTH)["tokens"], use_cache=False)

    for layer, (module, hidden, expected) in zip(ours.decoder.layers, calls, strict=True):
        attention, weights = layer.self_attention, dict(module.named_parameters())
        attention.load_state_dict(as_ours(dict(weights), ours.config.attention_output_gate))
        assert attention.core_attention.kernel.name_for(hidden) == "cpp"
        own = hidden.detach().transpose(0, 1).contiguous().requires_grad_()
        rotation = ours.rotary_pos_emb.rotation(torch.arange(LENGTH))
        output, bias = attention(own, None, rotary_pos_emb=rotation)
        output = (output if bias is None else output + bias).transpose(0, 1)
        assert relative_error(output, expected) < 2e-5

        output.backward(upstream)
        d_hidden, *d_weights = torch.autograd.grad(expected, [hidden, *weights.values()], upstream)
        assert relative_error(own.grad.transpose(0, 1), d_hidden) < 2e-5
        wanted = as_ours(dict(zip(weights, d_weights, strict=True)), ours.config.attention_output_gate)
        for name, weight in attention.named_parameters():
            assert relative_error(weight.grad, wanted[name]) < 2e-5, name


@pytest.mark.parametrize("fields", [{}, MLA], ids=["plain", "latent"])
def test_off_by_one_adds_one_to_the_denominator(fields):
    model = make_model(make_config(**TINY | fields, softmax_type="off-by-one")).double()
    core, seen = model.decoder.layers[0].self_attention.core_attention, []
    core.register_forward_hook(lambda _, inputs, output: seen.extend([*inputs[:3], output]))
    call(model, make_batch()).sum().backward()
    *heads, output = seen
    plain, log_sums = dense_attention(*heads, outside_window(16, 16), core.softmax_scale)
    total = log_sums.exp().permute(2, 0, 1)[..., None]
    assert_close(output, (plain * total / (1 + total)).flatten(2), rtol=0, atol=1e-13)
    assert not list(core.parameters())


@pytest.mark.parametrize(
    ("freq", "windowed"),
    [(None, "111111"), (1, "000000"), (2, "101010"), (3, "110111"), ([0, 1, 1, 0], "011001")],
)
def test_the_window_pattern_begins_again_for_further_tokens_and_each_kind_is_proved(freq, windowed):
    fields = {"num_layers": 4, "mtp_num_layers": 2, "window_size": (3, 0), "window_attn_skip_freq": freq}
    model = make_model(make_config(**TINY | fields))
    lefts = [layer.self_attention.core_attention.window[0] for layer in model.all_layers()]
    assert lefts == [3 if entry == "1" else -1 for entry in windowed]
    cases = [request.case for request in _kernel_cases.of_model(model.config, 64)]
    assert sorted(case.window for case in cases if isinstance(case, AttentionCase)) == sorted(set(lefts))


def gpt_config(**fields):
    return GPTConfig(**TINY | fields, max_position_embeddings=64).with_vocabulary(64)


def test_a_users_own_core_gets_the_window_only_in_its_layers():
    window = {"num_layers": 3, "mtp_num_layers": 1, "window_size": (3, 0), "window_attn_skip_freq": [0, 1, 0]}
    model, has_mask = build_model(gpt_config(**window, spec=["support.own_parts", "plain_core"])), []
    for layer in model.all_layers():
        core = layer.self_attention.core_attention
        core.register_forward_hook(lambda _, inputs, __: has_mask.append(inputs[-1] is not None))
    call(model, make_batch())
    assert has_mask == [False, True, False, False]


@pytest.mark.parametrize(
    ("spec", "fields", "flag"),
    [
        ("plain_core", {"softmax_type": "learnable"}, "--softmax-type learnable"),
        ("plain_core", {"qk_clip": True}, "--qk-clip"),
        ("toy_attention", {"softmax_type": "off-by-one"}, "--softmax-type off-by-one"),
        ("toy_attention", {"attention_output_gate": True}, "--attention-output-gate"),
        ("toy_attention", {"qk_clip": True}, "--qk-clip"),
        ("toy_attention", {"log_max_attention_logit": True}, "--log-max-attention-logit"),
    ],
)
def test_a_setting_that_an_own_part_would_pass_over_is_refused(spec, fields, flag):
    with pytest.raises(UserError, match=f"implements? {flag}. Drop"):
        build_model(gpt_config(**fields, spec=["support.own_parts", spec]))


class Bypassing(DotProductAttention):
    def forward(self, query, key, value, attention_mask):
        return query.flatten(2)


class Wrapping(DotProductAttention):
    def forward(self, query, key, value, attention_mask):
        return super().forward(2 * query, key, value, attention_mask)


def attention_with(core, **fields):
    spec = get_gpt_layer_local_spec().submodules.self_attention
    spec.submodules.core_attention = core
    return build_module(spec, config=make_config(**OURS | fields, add_bias_linear=False), layer_number=1)


@pytest.mark.parametrize(
    ("fields", "flag"),
    [({"softmax_type": "off-by-one"}, "--softmax-type off-by-one"), ({"qk_clip": True}, "--qk-clip")],
)
def test_a_subclass_that_bypasses_our_core_is_refused_in_its_first_pass(fields, flag):
    hidden = torch.ones(4, 1, 32)
    attention_with(Wrapping, **fields)(hidden, None)
    attention_with(Bypassing)(hidden, None)
    with pytest.raises(UserError, match=f"Bypassing did not call .* would ignore {flag}"):
        attention_with(Bypassing, **fields)(hidden, None)


def test_an_own_forward_cannot_leave_the_gate_out():
    attention = attention_with(DotProductAttention, attention_output_gate=True)
    with pytest.raises(UserError, match="--attention-output-gate"):
        attention.get_query_key_value_tensors(torch.ones(4, 1, 32))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (MLA | {"attention_output_gate": True}, "--attention-output-gate does not combine"),
        ({"window_attn_skip_freq": 0}, "at least 1"),
        ({"window_attn_skip_freq": [1, 0, 1]}, "3 entries .* --num-layers 2"),
        ({"window_attn_skip_freq": [1, 2]}, "one 0 or 1"),
        ({"softmax_type": "sink"}, "choose from vanilla, off-by-one, learnable"),
        ({"qk_clip_threshold": 0}, "above 0"),
        ({"qk_clip_alpha": 1}, "below 1"),
    ],
)
def test_what_cannot_work_is_refused(fields, message):
    with pytest.raises(ConfigError, match=message):
        make_config(**TINY | fields)


def test_the_planner_tells_windowed_layers_from_full_ones():
    inventory = Inventory(gpt_config(num_layers=4, window_size=(7, 0), window_attn_skip_freq=2))
    assert inventory.kinds == (0, 1, 0, 1)
    s = Scenario(config=inventory.model.config, seq_length=64, groups=defaultdict(lambda: 1))
    cores = (layer.self_attention.core_attention for layer in inventory.model.decoder.layers[:2])
    windowed, full = (cost_of(core, s).forward[FLOPS] for core in cores)
    assert windowed / full == 8 / (64 / 2)


def test_the_gate_counts_as_a_second_projection_of_the_queries():
    plain, gated = (flops_per_token(gpt_config(attention_output_gate=on), 64, 64) for on in (False, True))
    assert gated - plain == 2 * 6 * 32 * 32


@pytest.mark.parametrize(
    "backend",
    [pytest.param("aot_eager", marks=pytest.mark.more), pytest.param("inductor", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("more", [{}, {"attention_kernel": "torch", "recompute_granularity": "selective"}])
def test_a_compiled_attention_is_one_graph_with_the_same_results(backend, more):
    torch._dynamo.reset()
    fields = {"softmax_type": "learnable", "attention_output_gate": True, "log_max_attention_logit": True}
    found = []
    for compiles in False, True:
        model = make_model(make_config(**OURS | fields | more, window_size=(3, 0)))
        attention = model.decoder.layers[0].self_attention
        run = torch.compile(attention, fullgraph=True, backend=backend) if compiles else attention
        inputs = torch.randn(2, 8, 2, 32, generator=torch.Generator().manual_seed(0))
        outputs = [run(x, None)[0] for x in inputs]
        for output in outputs:
            output.square().sum().backward()
        gradients = [weight.grad for weight in attention.parameters()]
        found.append([outputs, gradients, attention.core_attention.largest_logits.so_far])
    assert found[0][2].min() > 0
    assert_close(*found, rtol=1e-4, atol=1e-4)
