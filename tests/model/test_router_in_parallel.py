"""Faults that trainers have shipped in how routers learn, each against one process or the plain formula."""

import pytest
import torch
from model_runs import (
    MOE,
    ROPE,
    SWIGLU,
    TINY,
    assert_same,
    call,
    combine,
    make_batch,
    make_config,
    make_model,
    run_layouts,
    size_of,
    step,
)

BASE = TINY | SWIGLU | MOE | {"params_dtype": torch.float64}
ROUTER = "decoder.layers.0.mlp.router"
BATCHES = [make_batch(seed=seed) for seed in range(4)]
LOSSES = {
    "load_balancing_loss": {"moe_aux_loss_coeff": 1.0},
    "seq_load_balancing_loss": {"moe_aux_loss_coeff": 1.0, "moe_router_load_balancing_type": "seq_aux_loss"},
    "global_load_balancing_loss": {
        "moe_aux_loss_coeff": 1.0,
        "moe_router_load_balancing_type": "global_aux_loss",
    },
    "z_loss": {"moe_z_loss_coeff": 1.0},
}
COUNTED = BASE | {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss", "global_aux_loss"],
    "moe_aux_loss_coeff": [0.1, 0.2, 0.3],
    "moe_z_loss_coeff": 0.1,
}
LOSS_LAYOUTS = ["tp2", "tp2-sp", "cp2", "dp2"]
LOSS_CASES = [(name, count, per_token) for name in LOSSES for count, per_token in ((1, 0), (4, 0), (2, 1))]
DISPATCHERS = ["dp2-ep2-allgather", "dp2-ep2-alltoall"]


def job(fields, batches=BATCHES[:2], **more):
    return {"fields": fields, "arguments": ROPE, "batches": batches, **more}


def loss_job(name, microbatches, per_token, layout):
    fields = BASE | LOSSES[name] | {"num_layers": 1, "calculate_per_token_loss": bool(per_token)}
    return job(fields, (BATCHES * 2)[: microbatches * size_of("dp", layout)], lm_weight=0.0)


def recompute_jobs():
    state = make_model(make_config(**COUNTED), **ROPE).state_dict()
    ties = {key: value * ("router" not in key) for key, value in state.items()}
    return {"ties": job(COUNTED, state=ties), "jitter": job(COUNTED | {"moe_input_jitter_eps": 0.3})}


def padded_jobs():
    """Micro-batches of 6, 2 and 4 real tokens, bare and then padded to 8."""
    bare, padded = [], []
    for seed, real in enumerate((6, 2, 4)):
        batch, is_padding = make_batch(1, 8, seed=seed), torch.arange(8)[None] >= real
        bare.append({key: value[:, :real] for key, value in batch.items()})
        padded.append(batch | {"padding_mask": is_padding, "loss_mask": batch["loss_mask"] * ~is_padding})
    return job(COUNTED, bare), job(COUNTED, padded)


@pytest.fixture(scope="module")
def results():
    jobs = {layout: {case: loss_job(*case, layout) for case in LOSS_CASES} for layout in LOSS_LAYOUTS}
    jobs["tp2-sp"]["padded"] = padded_jobs()[1]
    for layout in DISPATCHERS:
        jobs[layout] = recompute_jobs() | {"no aux loss": job(BASE)}
        jobs[f"{layout}-full"] = recompute_jobs()
    return run_layouts(jobs)


def plain_losses(name, logits, replicas):
    """The loss of each micro-batch, from its logits [s, b, E]."""
    probs = [z.softmax(-1) for z in logits]
    shares = [torch.zeros_like(z).scatter(-1, z.topk(2).indices, 1 / 2) for z in logits]
    for index, (z, p, share) in enumerate(zip(logits, probs, shares, strict=True)):
        so_far = torch.cat(shares[: (index // replicas + 1) * replicas])
        yield {
            "load_balancing_loss": 4 * (p.mean((0, 1)) * share.mean((0, 1))).sum(),
            "seq_load_balancing_loss": 4 * (p.mean(0) * share.mean(0)).sum(-1).mean(),
            "global_load_balancing_loss": 4 * (p.mean((0, 1)) * so_far.mean((0, 1))).sum(),
            "z_loss": z.logsumexp(-1).square().mean(),
        }[name]


@pytest.mark.parametrize("layout", LOSS_LAYOUTS)
def test_router_losses_have_the_strength_of_their_formula(layout, results):
    model, inputs = make_model(make_config(**BASE | {"num_layers": 1}), **ROPE), []
    router = model.get_submodule(ROUTER)
    router.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].detach()))
    for batch in BATCHES * 2:
        call(model, batch)
    for name, microbatches, per_token in LOSS_CASES:
        batches = loss_job(name, microbatches, per_token, layout)["batches"]
        logits = [x @ router.weight.T for x in inputs[: len(batches)]]
        losses = torch.stack(list(plain_losses(name, logits, size_of("dp", layout))))
        objective = losses.mean()
        if per_token:  # Every token is routed, but only the unmasked ones are counted.
            objective = losses.sum() * 32 / sum(batch["loss_mask"].sum() for batch in batches)
        (expected,) = torch.autograd.grad(objective, router.weight)
        got = results[layout][name, microbatches, per_token]
        assert expected.abs().max() > 1e-3
        torch.testing.assert_close(got["grads"][f"{ROUTER}.weight"], expected, rtol=1e-9, atol=1e-12)
        torch.testing.assert_close(
            torch.stack([got["metrics"][name, 1, i] for i in range(len(batches))]), losses
        )


@pytest.mark.parametrize("layout", DISPATCHERS)
def test_router_learns_from_the_main_loss_alone(layout, results):
    expected = combine([step(**job(BASE))])["grads"]
    assert expected[f"{ROUTER}.weight"].abs().min() > 0
    assert_same(results[layout]["no aux loss"]["grads"], expected, 1e-9)


def test_padding_changes_no_loss_count_or_gradient(results):
    got, expected = results["tp2-sp"]["padded"], combine([step(**padded_jobs()[0])])
    assert expected["weights"][f"{ROUTER}.expert_bias"].any()
    for kind in ("grads", "metrics", "weights"):
        assert_same(got[kind], expected[kind], 1e-9)


@pytest.mark.parametrize("layout", DISPATCHERS)
@pytest.mark.parametrize("name", ["ties", "jitter"])
def test_recomputation_changes_no_gradient_bias_or_log(layout, name, results):
    for kind in ("grads", "metrics", "weights"):
        assert_same(results[f"{layout}-full"][name][kind], results[layout][name][kind], 0)


@pytest.mark.parametrize(
    "recompute",
    [
        {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2},
        {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1},
        {"recompute_granularity": "selective", "recompute_modules": ["moe", "core_attn"]},
    ],
)
def test_recomputation_without_a_schedule_saves_memory_and_counts_once(recompute):
    def run(**fields):
        noisy = {"hidden_dropout": 0.1, "attention_dropout": 0.1, "moe_input_jitter_eps": 0.1}
        model, saved = make_model(make_config(**COUNTED | noisy | fields), **ROPE), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
            losses = [call(model, batch).mean() for batch in BATCHES[:2]]
        for loss in losses:
            loss.backward()
        assert model.get_submodule(ROUTER).local_tokens_per_expert.sum() == 2 * 32 * 2
        return {key: parameter.grad for key, parameter in model.named_parameters()}, sum(saved)

    (got, less), (expected, more) = run(**recompute), run()
    assert_same(got, expected, 0)
    assert less < 0.75 * more
