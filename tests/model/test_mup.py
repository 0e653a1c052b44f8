"""muP: each of its rules against the same thing done by hand, and the coordinate check."""

import warnings
from functools import partial

import pytest
import torch

from megatron.core._base.sharding import placed_tensors
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

VOCABULARY, LENGTH = 64, 16
TOKENS = torch.randint(VOCABULARY, (4, LENGTH + 1), generator=torch.Generator().manual_seed(0))
INPUTS, LABELS = (TOKENS[:, :-1], torch.arange(LENGTH).expand(4, -1), None), TOKENS[:, 1:]
MUP = {"use_mup": True, "mup_base_hidden_size": 16}
LATENT = {"multi_latent_attention": True, "qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "v_head_dim": 8}


def build(tied=False, **settings):
    usual = {"num_layers": 1, "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": LENGTH}
    config = GPTConfig(**usual | {"hidden_dropout": 0, "attention_dropout": 0} | settings)
    model_parallel_cuda_manual_seed(1)
    spec = get_gpt_decoder_block_spec(config, False)
    return GPTModel(config, spec, VOCABULARY, LENGTH, share_embeddings_and_output_weights=tied)


def optimizer_of(net, **settings):
    model = DistributedDataParallel(net.config, DistributedDataParallelConfig(), net)
    return get_megatron_optimizer(OptimizerConfig(**settings), [model])


def test_hidden_weights_start_smaller_and_the_embedding_and_output_layer_do_not():
    plain = build(num_moe_experts=4).state_dict()
    for name, weight in build(num_moe_experts=4, **MUP).state_dict().items():
        is_hidden = name.startswith("decoder") and "norm" not in name
        torch.testing.assert_close(weight, plain[name] * (0.5 if is_hidden else 1), msg=name)


@pytest.mark.parametrize(
    ("shared", "given", "logits", "softmax"),
    [
        ({}, {}, 1 / 4, 1 / 16),
        ({"tied": True}, {"mup_output_mult": 3.0, "mup_base_head_dim": 4.0}, 3.0, 2 / 16),
        (LATENT, {"mup_attn_scale_power": 0.75}, 1 / 4, 12**-0.75),
        ({}, {"mup_base_hidden_size": None}, 1.0, 1 / 16),
    ],
)
def test_the_multipliers_are_those_that_one_could_fold_into_the_weights(shared, given, logits, softmax):
    shared = shared | {"params_dtype": torch.float64, "init_method_std": 0.3, "mtp_num_layers": 1}
    net = build(**shared | MUP | given, mup_embedding_mult=5.0)
    plain = build(**shared | {"tied": False}, softmax_scale=softmax)
    state = {name: weight * (5 if "embedding." in name else 1) for name, weight in net.state_dict().items()}
    output = net.shared_embedding_or_output_weight() if shared.get("tied") else net.output_layer.weight
    plain.load_state_dict(state | {"output_layer.weight": logits * output})
    torch.testing.assert_close(net(*INPUTS), plain(*INPUTS))
    torch.testing.assert_close(net(*INPUTS, labels=LABELS), plain(*INPUTS, labels=LABELS))
    torch.testing.assert_close(net.mtp.losses, plain.mtp.losses)


@pytest.mark.parametrize(
    ("settings", "hidden", "vector", "vocabulary"),
    [
        ({}, 1 / 4, 1, 1),
        ({"decoupled_lr": 0.7, "decoupled_min_lr": 0.07}, 1 / 4, 1, 7),
        ({"optimizer": "sgd"}, 1, 4, 4),
        ({"optimizer": "sgd", "decoupled_lr": 0.7, "decoupled_min_lr": 0.07}, 1, 4, 7),
        ({"optimizer": "muon", "muon_scale_mode": "unit_rms_norm"}, 1, 1, 1),
    ],
)
def test_learning_rates_and_epsilon_follow_the_width(settings, hidden, vector, vocabulary):
    net = build(num_moe_experts=4, **MUP)
    with warnings.catch_warnings(action="error", category=UserWarning):
        optimizer = optimizer_of(net, lr=0.1, **settings)
    assert len(optimizer.shards) == len(list(placed_tensors(net)))

    def assert_rates(lr):
        for shard in optimizer.shards:
            key, group = shard.placed.key, shard.group.settings
            is_hidden = key.startswith("decoder") and key.endswith("weight") and "norm" not in key
            is_vocabulary = "word_embeddings" in key or "output_layer" in key
            factor = hidden if is_hidden else vocabulary if is_vocabulary else vector
            assert group["lr"] == pytest.approx(lr * factor), key
            if group["rule"] == "adam":
                assert group["eps"] == (1e-8 / 4 if is_hidden else 1e-8), key

    assert_rates(0.1)
    OptimizerParamScheduler(optimizer, 0, 0.1, 0.01, 0, 10, "linear", 0.1, 0.1, 10, "constant").step(10)
    assert_rates(0.01)


def test_muon_warns_of_a_scale_that_does_not_carry_over():
    with pytest.warns(UserWarning, match="--muon-scale-mode spectral, --use-mup may not"):
        optimizer_of(build(**MUP), optimizer="muon")


def changes_after_a_few_steps(width, use_mup, **settings):
    """The mean size of what training has added to the layer's output and to the logits."""
    sizes = {"hidden_size": width, "ffn_hidden_size": width, "num_attention_heads": width // 16}
    net = build(**sizes, use_mup=use_mup, mup_base_hidden_size=64, init_method_std=0.1)
    optimizer, seen = optimizer_of(net, clip_grad=0, **settings), []

    def activations():
        hook = net.decoder.layers[0].register_forward_hook(lambda _, __, result: seen.append(result[0]))
        with torch.no_grad(), hook:
            logits = net(*INPUTS)
        return seen.pop(), logits

    before = activations()
    for _ in range(3):
        optimizer.zero_grad()
        net(*INPUTS, labels=LABELS).mean().backward()
        optimizer.step()
    return torch.stack([(now - then).abs().mean() for now, then in zip(activations(), before, strict=True)])


@pytest.mark.parametrize(
    "settings",
    [
        {"lr": 1e-3},
        pytest.param({"lr": 1e-2, "optimizer": "sgd"}, marks=pytest.mark.more),
        pytest.param(
            {"lr": 1e-3, "optimizer": "muon", "muon_scale_mode": "unit_rms_norm"}, marks=pytest.mark.more
        ),
    ],
    ids=["adam", "sgd", "muon"],
)
def test_activations_move_alike_at_every_width_and_without_mup_they_grow(settings):
    changes = partial(changes_after_a_few_steps, **settings)
    narrow, middle, wide = (changes(width, use_mup=True) for width in (64, 256, 1024))
    growth = changes(1024, use_mup=False) / changes(64, use_mup=False)
    for ratio in (*middle / narrow, *wide / narrow):
        assert 0.5 < ratio < 2
    assert growth.min() > 4
