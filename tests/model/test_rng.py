"""The hash behind every initial weight and mask. A change to it changes every run, so it is frozen here."""

import statistics

import pytest
import torch
from model_runs import MOE, TINY, make_config, make_model

from megatron.core._base import rng
from megatron.core._kernels.dropout import Dropout

MASK = 2**64 - 1


def splitmix64(seed, index):
    """Output number `index` of the generator, unsigned."""
    z = (seed + (index + 1) * 0x9E3779B97F4A7C15) & MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
    return z ^ z >> 31


def test_bits_are_the_published_splitmix64_stream():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [splitmix64(0, index) for index in range(3)] == published
    assert [value & MASK for value in rng.bits(0, torch.arange(3)).tolist()] == published


@pytest.mark.parametrize("key", [1234, -1, 2**63 - 1, -(2**63)])
def test_each_coordinate_seeds_the_next(key):
    coordinates = rng.grid((2**40, 7), (3, 50), torch.device("cpu"))
    unsigned = [
        splitmix64(splitmix64(key, 2**40 + row), 7 + column) for row in range(3) for column in range(50)
    ]
    assert [value & MASK for value in rng.bits(key, *coordinates).flatten().tolist()] == unsigned
    quantiles = [(((value ^ 2**63) >> 11) + 0.5) / 2**53 for value in unsigned]
    normal = [statistics.NormalDist().inv_cdf(quantile) for quantile in quantiles]
    assert rng.normal(key, *coordinates).flatten().tolist() == pytest.approx(normal, abs=1e-12)
    assert rng.bernoulli(0.3, key, *coordinates).flatten().tolist() == [q < 0.3 for q in quantiles]


def test_keys_and_initial_weights_are_frozen():
    assert rng.derive_key(1234, "layer 1", "router", 1) == 620497097512773845
    state = make_model(make_config(**TINY | MOE), seed=1234).state_dict()
    frozen = {
        "embedding.word_embeddings.weight": -0.0556718,
        "decoder.layers.1.self_attention.linear_proj.weight": 0.097631581,
        "decoder.layers.0.mlp.router.weight": 0.14695127,
        "decoder.layers.1.mlp.experts.linear_fc2.weight": 0.1387458,
        "output_layer.weight": 0.057188518,
    }
    assert {key: state[key].flatten()[-1].item() for key in frozen} == pytest.approx(frozen, rel=1e-6)


def test_values_have_their_distribution():
    coordinates = rng.grid((0, 0), (400, 500), torch.device("cpu"))
    values = rng.normal(rng.derive_key("test"), *coordinates)
    assert abs(values.mean()) < 0.01 and abs(values.std() - 1) < 0.01
    for neighbours in (values[1:] * values[:-1], values[:, 1:] * values[:, :-1]):
        assert abs(neighbours.mean()) < 0.01
    dropped = Dropout(0.25, 7, coordinates)(torch.ones(400, 500))
    assert abs((dropped == 0).float().mean() - 0.25) < 0.005 and abs(dropped.mean() - 1) < 0.005


def test_initial_weights_have_megatrons_scales():
    sizes = {"hidden_size": 128, "ffn_hidden_size": 128, "num_layers": 2, "embedding_init_method_std": 1.0}
    model = make_model(make_config(**TINY | MOE | sizes, moe_layer_freq=2))
    for name, weight in model.named_parameters():
        if "router" in name and weight.ndim == 1:
            continue
        if weight.ndim == 1 or name.endswith("bias"):
            assert (weight == name.endswith("norm.weight")).all(), name
        else:
            std = 1.0 if "embedding" in name else 0.1 if "proj" in name or "fc2" in name else 0.2
            assert weight.std().item() == pytest.approx(std, rel=0.1), name
