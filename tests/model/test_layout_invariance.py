"""Every layout starts from one process's weights and gives its losses, gradients and logs, in float64."""

import itertools

import pytest
import torch
from model_runs import (
    MLA,
    MOE,
    ROPE,
    SWIGLU,
    TINY,
    assert_same,
    combine,
    make_batch,
    run_layouts,
    step,
)

from megatron.core.packed_seq_params import PackedSeqParams

BASE = TINY | {
    "num_layers": 4,
    "params_dtype": torch.float64,
    "hidden_dropout": 0.1,
    "attention_dropout": 0.1,
}
DEEPSEEK_ROUTING = {
    "moe_layer_freq": [0, 0, 1, 1],
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_load_balancing_type": "seq_aux_loss",
    "moe_aux_loss_coeff": 0.1,
    "moe_shared_expert_intermediate_size": 8,
}
DEEPSEEK = BASE | SWIGLU | MLA | MOE | DEEPSEEK_ROUTING | {"mtp_num_layers": 2, "mscale_all_dim": 0.7}
BATCHES = [make_batch(seed=seed) for seed in range(2)]
PACKED = PackedSeqParams("thd", torch.tensor([0, 8, 24]))


def job(fields, arguments, batches=BATCHES, **more):
    return {"fields": fields, "arguments": arguments, "batches": batches, **more}


JOBS = {
    "latent attention, two MTP depths": job(DEEPSEEK, ROPE),
    "packed, per-token loss, direct queries": job(
        DEEPSEEK | {"q_lora_rank": None, "calculate_per_token_loss": True, "window_size": (5, 0)},
        ROPE | {"share_embeddings_and_output_weights": True},
        [make_batch(1, 32, seed=seed) for seed in range(2)],
        packed_seq_params=PACKED,
    ),
    # Only five of the table's rows are real, so some tensor-parallel ranks hold nothing but padding.
    "learned positions, MTP, padded vocabulary, own init": job(
        BASE
        | {
            "mtp_num_layers": 1,
            "window_size": (3, 0),
            "init_method": torch.nn.init.xavier_uniform_,
            "add_bias_linear": False,
        },
        {"unpadded_vocab_size": 5, "share_embeddings_and_output_weights": True},
        [make_batch(vocabulary=5, seed=seed) for seed in range(2)],
    ),
    "full-width RMSNorm, Sinkhorn, jitter": job(
        BASE
        | SWIGLU
        | MOE
        | {"qk_layernorm_full_width": True, "normalization": "RMSNorm", "rotary_scaling_factor": 4.0}
        | {"moe_router_load_balancing_type": "sinkhorn", "moe_input_jitter_eps": 0.1, "moe_layer_freq": 2},
        {"position_embedding_type": "yarn"},
    ),
    "full-width LayerNorm on one key head, biases, capacity": job(
        BASE
        | MOE
        | {"qk_layernorm_full_width": True, "num_query_groups": 1, "layernorm_zero_centered_gamma": True}
        | {"moe_expert_capacity_factor": 0.8, "moe_layer_freq": 3},
        ROPE | {"share_embeddings_and_output_weights": True},
    ),
}
QUICK = ["tp2", "tp2-sp-ep2-etp1-selective", "cp2-ep2-alltoall", "pp2-vpp2-full"]
LONG = [
    "dp2-ep2-alltoall-full",
    "tp2-sp-pp2-alltoall-full",
    "tp4",
    "tp4-sp-ep2-etp2",
    "cp4-ep4",
    "pp4",
    "cp2-pp2-vpp2-ep2-selective",
    "tp2-cp2-dp2-ep4-etp2-alltoall",
]


@pytest.fixture(scope="module")
def alone():
    return {name: combine([step(**job)]) for name, job in JOBS.items()}


def weights_and_offsets(result):
    """The weights are those from before the step. Sinkhorn's offsets are one of its results."""
    weights = dict(result["weights"])
    offsets = {key: weights.pop(key) for key in result["weights"] if key.endswith("sinkhorn_offsets")}
    return weights, offsets


def assert_same_step(got, expected):
    assert got["loss"] == pytest.approx(expected["loss"], rel=1e-9)
    (weights, offsets), (expected_weights, expected_offsets) = map(weights_and_offsets, (got, expected))
    assert_same(weights, expected_weights, 0)
    assert_same(offsets, expected_offsets, 1e-9)
    assert_same(got["metrics"], expected["metrics"], 1e-9)
    # A shift of all keys changes nothing, so some gradients are pure rounding: compare on the model's scale.
    largest = max(grad.abs().max().item() for grad in expected["grads"].values())
    torch.testing.assert_close(got["grads"], expected["grads"], rtol=1e-9, atol=1e-12 * largest)


@pytest.mark.slow  # The trainer's random layouts cover this ground in every run.
@pytest.mark.parametrize("layouts", [QUICK, LONG], ids=["quick", "long"])
def test_layout_changes_nothing(layouts, alone):
    name = "latent attention, two MTP depths"
    placed = JOBS[name] | {"fields": DEEPSEEK | {"pipeline_model_parallel_layout": "Etttt|mmL"}}
    results = run_layouts(dict.fromkeys(layouts, JOBS) | {"pp2": {name: placed}})
    for layout, named in results.items():
        for name, got in named.items():
            print(layout, name)
            assert_same_step(got, alone[name])


def test_no_two_experts_or_layers_start_equal(alone):
    weights = alone["latent attention, two MTP depths"]["weights"]
    matrices = [m for w in weights.values() if w.ndim > 1 for m in (w if w.ndim == 3 else [w])]
    starts = [matrix.flatten()[:8] / matrix.flatten()[0] for matrix in matrices]
    assert not any(torch.allclose(a, b) for a, b in itertools.combinations(starts, 2))


def test_routers_of_mtp_layers_are_numbered_after_the_last_layer(alone):
    reported = {key[:2] for key in alone["latent attention, two MTP depths"]["metrics"]}
    routers = {("seq_load_balancing_loss", layer) for layer in (3, 4, 5, 6)}
    assert reported == routers | {("mtp_1 loss", 0), ("mtp_2 loss", 0)}
