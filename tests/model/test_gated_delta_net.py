"""Gated DeltaNet against transformers' module, and in a model against each document alone."""

import copy
import dataclasses
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from megatron.core._base.errors import ConfigError, UserError
from megatron.core._parallel.document_mask import DocumentMask
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt._flops import flops_per_token
from megatron.core.models.gpt.experimental_attention_variant_module_specs import (
    get_gated_delta_net_module_spec,
    get_transformer_block_with_experimental_attention_variant_spec,
)
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm.gated_delta_net import GatedDeltaNet
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from support.attention_cases import document_starts

SIZES = {
    "hidden_size": 24,
    "num_attention_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 7,
    "linear_conv_kernel_dim": 3,
}
CUTS = [[0, 1, 3, 32, 70, 80], [0, 45, 80]]


def config_with(**changes):
    settings = {"num_layers": 2, "experimental_attention_variant": "gdn", "linear_attention_freq": 2}
    settings |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.2}
    return TransformerConfig(**SIZES | settings | changes)


def remembering(module):
    """As initialised, most heads forget within a token or two, and the gains are all alike."""
    for name, weight in module.named_parameters():
        if name.endswith("A_log"):
            weight.data -= 5
        elif weight.ndim == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    return module


def gpt(config, spec=None):
    torch.manual_seed(0)
    spec = spec or get_transformer_block_with_experimental_attention_variant_spec(config)
    return remembering(GPTModel(config, spec, 50, 80, position_embedding_type="rope"))


def in_our_layout(theirs):
    """Of transformers' weights, or of their gradients. Its projections go by key head."""
    qkvz = theirs["in_proj_qkvz.weight"].unflatten(0, (2, -1)).split([10, 10, 21, 21], dim=1)
    ba = theirs["in_proj_ba.weight"].unflatten(0, (2, -1)).split([3, 3], dim=1)
    ours = {name: theirs[name] for name in ("conv1d.weight", "dt_bias", "A_log", "out_proj.weight")}
    rows = torch.cat([part.flatten(0, 1) for part in (*qkvz, *ba)])
    return ours | {"in_proj.weight": rows, "out_norm.weight": theirs["norm.weight"]}


def test_the_layer_is_that_of_transformers():
    qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    torch.manual_seed(0)
    theirs = remembering(qwen.Qwen3NextGatedDeltaNet(qwen.Qwen3NextConfig(**SIZES, rms_norm_eps=1e-5), 0))
    ours = GatedDeltaNet(config_with(layernorm_zero_centered_gamma=True))  # Its norm follows neither flag.
    ours.load_state_dict(in_our_layout(theirs.state_dict()))
    x, upstream = torch.randn(150, 2, 24, requires_grad=True), torch.randn(150, 2, 24)
    their_x = x.detach().requires_grad_()

    (found, bias), expected = ours(x, None), theirs(their_x.transpose(0, 1)).transpose(0, 1)
    torch.autograd.backward([found, expected], [upstream, upstream])
    assert bias is None
    assert_close(found, expected, rtol=0, atol=2e-5)
    gradients = in_our_layout({name: weight.grad for name, weight in theirs.named_parameters()})
    for name, leaf in [*ours.named_parameters(), ("input", x)]:
        want = gradients.get(name, their_x.grad)
        assert_close(leaf.grad, want, rtol=0, atol=1e-4 * float(want.abs().max()), msg=name)


def test_the_initial_weights_are_megatrons():
    layer = GatedDeltaNet(config_with(linear_num_value_heads=400, linear_conv_kernel_dim=4))
    rates = layer.A_log.exp()
    assert 1 <= rates.min() < 2 and 15 < rates.max() <= 16 and 7.5 < rates.mean() < 9.5
    assert 0.49 < layer.conv1d.weight.abs().max() <= 0.5
    assert (layer.dt_bias == 1).all() and (layer.out_norm.weight == 1).all()


def document_mask(rows):
    return DocumentMask(document_starts(80, *rows), None, torch.device("cpu"))


@pytest.mark.parametrize("given_as", ["documents", "a dense mask", "packed sequences", "a causal mask"])
def test_a_model_treats_each_document_as_if_alone(given_as):
    model = gpt(config_with(params_dtype=torch.float64))
    rows = {"packed sequences": CUTS[:1], "a causal mask": [[0, 80]] * 2}.get(given_as, CUTS)
    ids, mask, packed = torch.randint(50, (len(rows), 80)), document_mask(rows), None
    if given_as == "packed sequences":
        cuts = torch.tensor(CUTS[0], dtype=torch.int32)
        mask, packed = None, PackedSeqParams(qkv_format="thd", cu_seqlens_q=cuts, cu_seqlens_kv=cuts)
    elif given_as != "documents":
        mask = mask.dense()[: 1 if given_as == "a causal mask" else 2]
    together = model(ids, None, mask, packed_seq_params=packed)
    for row, cuts in enumerate(rows):
        for start, end in pairwise(cuts):
            alone = model(ids[row, None, start:end], None, None)
            assert_close(together[row, start:end], alone[0], rtol=0, atol=1e-5)  # Rotary angles are fp32.
    assert given_as != "documents" or mask._dense is None


def test_padding_on_the_left_changes_nothing():
    layer, hidden = GatedDeltaNet(config_with(params_dtype=torch.float64)), torch.randn(8, 2, 24).double()
    mask = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
    mask[..., :3] = True
    assert_close(layer(hidden, mask)[0][3:], layer(hidden[3:])[0], rtol=0, atol=1e-12)


def masks_that_no_recurrence_gives():
    causal = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
    hole, padded = causal.clone(), causal.clone()
    hole[..., 5, 2] = padded[..., 3] = True
    yield from (hole, padded, torch.zeros_like(causal), causal | torch.ones_like(causal).tril(-3))
    yield from (causal.float(), causal[..., :4])


@pytest.mark.parametrize("mask", list(masks_that_no_recurrence_gives()))
def test_a_mask_that_it_cannot_follow_is_refused(mask):
    with pytest.raises(UserError, match="attention_mask"):
        GatedDeltaNet(config_with())(torch.randn(8, 2, 24), mask)


def kinds(layers):
    return [isinstance(layer.self_attention, GatedDeltaNet) for layer in layers]


@pytest.mark.parametrize(
    ("freq", "expected"), [(4, [1, 1, 1, 0, 0]), (3, [1, 1, 0, 1, 1]), ([0, 1, 1, 0], [0, 1, 1, 0, 0])]
)
def test_the_layers_follow_the_pattern_and_prediction_the_last(freq, expected):
    config = config_with(num_layers=4, linear_attention_freq=freq, mtp_num_layers=1)
    assert kinds(gpt(config).all_layers()) == expected
    (on_a_stage_without_layers,) = get_gpt_mtp_block_spec(config, TransformerBlockSubmodules([])).layer_specs
    assert (on_a_stage_without_layers.submodules.self_attention.module is GatedDeltaNet) == expected[-1]


def test_a_spec_cannot_pass_over_the_pattern():
    config, spec = config_with(), get_gpt_layer_local_spec()
    with pytest.raises(UserError, match=r"layer 1 SelfAttention.*get_gpt_decoder_block_spec"):
        gpt(config, spec)
    spec.submodules.self_attention = get_gated_delta_net_module_spec(config)
    with pytest.raises(UserError, match=r"layer 2 GatedDeltaNet.*full attention"):
        gpt(config, spec)
    assert kinds(gpt(config_with(linear_attention_freq=[1, 1]), spec).all_layers()) == [True, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"experimental_attention_variant": "gdn2"}, "gdn2 is not supported; choose from gated_delta_net"),
        ({"experimental_attention_variant": "dsa"}, "dsa is not supported"),
        ({"linear_attention_freq": None}, "needs --linear-attention-freq"),
        ({"linear_attention_freq": 0}, "at least 1"),
        ({"linear_attention_freq": [1, 0, 1]}, "one 0 or 1 for each of --num-layers 2"),
        ({"linear_num_value_heads": 5}, "--linear-num-value-heads 5 cannot be split"),
        ({"tensor_model_parallel_size": 2, "context_parallel_size": 2}, "products that work: 1, 2"),
    ],
)
def test_impossible_settings_are_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        config_with(**changes)


def test_the_flops_are_megatrons():
    one = config_with(num_layers=1, linear_attention_freq=[1])
    two = dataclasses.replace(one, num_layers=2, linear_attention_freq=[1, 1])
    keys, values = 2 * 10, 6 * 7
    mixing = 24 * (2 * keys + 2 * values + 2 * 6) + 3 * (2 * keys + values) + 4 * 6 * 7**2 + values * 24
    assert flops_per_token(two, 80, 50) - flops_per_token(one, 80, 50) == 6 * (mixing + 2 * 24 * 96)


def output_and_gradients(layer, x):
    output, _ = layer(x, None)
    return output, *torch.autograd.grad(output.float().square().sum(), list(layer.parameters()))


@pytest.mark.parametrize(("dtype", "share"), [(torch.bfloat16, 0.04), (torch.float16, 0.005)])
def test_16_bits_and_autocast_stay_near_fp32(dtype, share):
    torch.manual_seed(0)
    narrow, x = remembering(GatedDeltaNet(config_with(params_dtype=dtype))), torch.randn(80, 2, 24).to(dtype)
    wide = copy.deepcopy(narrow).float()
    expected = output_and_gradients(wide, x.float())
    with torch.autocast("cpu", dtype):
        under_autocast = output_and_gradients(wide, x.float())
    for found in (output_and_gradients(narrow, x), under_autocast):
        assert found[0].dtype == dtype
        for got, want in zip(found, expected, strict=True):
            assert (got.float() - want).norm() < share * want.norm()


@pytest.mark.more
def test_it_compiles_as_one_graph(compiler):
    layer, x = remembering(GatedDeltaNet(config_with())), torch.randn(70, 2, 24)
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    assert_close(output_and_gradients(compiled, x), output_and_gradients(layer, x))
