"""The router against Megatron's numbers and against the formulas."""

import json

import pytest
import torch
from model_runs import BIASED, MOE, TINY, assert_same, make_config, with_prefix

from megatron.core._step.microbatches import Microbatch
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler, sinkhorn
from megatron.core.transformer.moe.router import TopKRouter
from support.reference import REFERENCE, cases, load_case

SINKHORN = {"num_moe_experts": 8, "moe_router_load_balancing_type": "sinkhorn"}


def make_router(**fields):
    return TopKRouter(make_config(**TINY | MOE | fields))


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("name", cases("router"))
def test_router_gives_megatrons_numbers(name):
    case, tensors = load_case("router", name)
    router = TopKRouter(make_config(**case["config"])).train(case["training"])
    router.load_state_dict({key: tensors[key] for key in ("weight", "bias", "expert_bias") if key in tensors})
    MoEAuxLossAutoScaler.set_loss_scale(torch.tensor(case["aux_loss_backward_scale"]))
    for number in range(case["steps"]):
        step = with_prefix(tensors, f"step{number}.")
        router.zero_grad()
        x = step["input"].requires_grad_()
        probs, routing_map = router(x, step.get("padding_mask"))
        probs.backward(step["grad_probs"])
        if case["config"].get("moe_pad_expert_input_to_capacity"):  # Which tokens fill it is arbitrary.
            assert torch.equal(routing_map.sum(0), step["routing_map"].sum(0))
            assert routing_map[step["probs"] > 0].all()
        else:
            assert torch.equal(routing_map, step["routing_map"])
        got = {"probs": probs, "logits": router.gating(x).flatten(0, 1), "grad_input": x.grad}
        got |= {f"grad_{key}": parameter.grad for key, parameter in router.named_parameters()}
        assert_same(got, {key: step[key] for key in got}, 1e-5)
        losses = {key: loss.item() for key, loss in router.losses.items()}
        assert losses == pytest.approx(case["losses"][number], rel=1e-5)
    if "updated_expert_bias" in tensors:
        assert torch.equal(router.local_tokens_per_expert, tensors["tokens_per_expert"].long())
        router.end_step()
        assert torch.equal(router.expert_bias, tensors["updated_expert_bias"])


def route_by_sinkhorn(logits, **fields):
    """The routing map, and what the router reported."""
    router, microbatch = make_router(**SINKHORN | {"num_moe_experts": logits.shape[1]} | fields), Microbatch()
    with microbatch.active():
        probs, routing_map = router.routing(logits)
    assert probs.isfinite().all() and (routing_map.sum(1) == router.topk).all()
    assert [name for name, _ in microbatch.metrics] == ["sinkhorn_rounds", "sinkhorn_residual"]
    return routing_map, {name: value.item() for (name, _), value in microbatch.metrics.items()}


def imbalance(choices):
    load = choices.sum(0).float()
    return (load.max() / load.mean()).item()


@pytest.mark.parametrize("name", cases("sinkhorn_stall"))
def test_sinkhorn_converges_where_megatrons_stalls(name):
    case, tensors = load_case("sinkhorn_stall", name)
    logits, topk = tensors["logits"].float(), case["topk"]
    routing_map, reported = route_by_sinkhorn(logits, moe_router_topk=topk)
    balanced = sinkhorn(logits)
    public_map = torch.zeros_like(routing_map).scatter_(1, balanced.topk(topk).indices, True)
    for chosen in (routing_map, public_map):
        assert (~chosen.gather(1, tensors["converged_topk"].long())).float().mean() <= 0.002
        assert imbalance(chosen) == pytest.approx(case["converged"]["max_over_mean_load"], abs=0.01)
    assert reported["sinkhorn_rounds"] == case["stop_rule"]["0.001"]["rounds"]
    assert reported["sinkhorn_residual"] < 1e-3
    torch.testing.assert_close(balanced.sum(1), torch.full([len(logits)], 1 / len(logits)))
    assert (balanced.sum(0) * logits.shape[1] - 1).abs().max() < 2e-3


def test_sinkhorn_balances_the_recipes_whose_logits_are_not_stored():
    rows = json.loads((REFERENCE / "sinkhorn_stall/table_only.json").read_text())
    for row in rows.values():
        r = row["recipe"]
        logits = r["scale"] * randn(r["tokens"], r["experts"])
        logits += r["token_std"] * randn(r["tokens"], 1, seed=1)
        logits += r["offset"] + torch.linspace(-r["spread"], r["spread"], r["experts"])
        logits[:, 0] += r["expert0"]
        routing_map, _ = route_by_sinkhorn(logits, moe_router_topk=r["topk"])
        assert imbalance(routing_map) < row["converged"]["max_over_mean_load"] + 0.05, r


@pytest.mark.parametrize("scale", [1, 30, 1e4, 3e37])
@pytest.mark.parametrize("limit", [1, 7, 30])
def test_sinkhorn_is_bounded_and_finite(scale, limit):
    logits = randn(256, 8) * scale
    logits[:, 0] -= 8
    _, reported = route_by_sinkhorn(logits, moe_sinkhorn_max_iters=limit, moe_sinkhorn_tol=0)
    assert reported["sinkhorn_rounds"] == limit
    assert sinkhorn(logits, 0, limit).isfinite().all()


def test_sinkhorn_ignores_a_shift_and_beats_plain_top_k():
    logits = (randn(256, 8) * 1024).round() / 1024  # So that the shifts are exact.
    logits[:, 0] -= 8
    routing_map, _ = route_by_sinkhorn(logits)
    assert all(torch.equal(route_by_sinkhorn(logits + shift)[0], routing_map) for shift in (-12, -500, 500))
    assert imbalance(routing_map) < imbalance(make_router(**SINKHORN).eval().routing(logits)[1])


def test_sinkhorn_reads_nothing_back_from_a_device():
    assert sinkhorn(torch.empty(64, 8, device="meta")).shape == (64, 8)


def test_balance_loss_scores_collapse_and_even_load():
    router = make_router(moe_router_topk=1, moe_router_pre_softmax=True, moe_aux_loss_coeff=0.01)
    for experts, score in ((torch.zeros(16), 4), (torch.ones(16), 4), (torch.arange(16) % 4, 1)):
        router.routing(20 * torch.eye(4)[experts.long()])
        assert router.losses["load_balancing_loss"].item() == pytest.approx(score, rel=1e-6)


def test_expert_bias_stays_exact_in_half_precision():
    router = make_router(**BIASED, num_moe_experts=2, moe_router_topk=1, bf16=True)
    router.expert_bias.fill_(4.001)
    wrapped = Float16Module(router.config, router)
    assert router.weight.dtype == torch.bfloat16
    assert torch.equal(wrapped.state_dict()["expert_bias"], torch.full([2], 4.001))
    for step in (1, 2):
        router.routing(8 * torch.eye(2).repeat_interleave(torch.tensor([40_840, 40_960]), 0).bfloat16())
        assert router.local_tokens_per_expert.tolist() == [40_840, 40_960]
        router.end_step()
        assert router.expert_bias.tolist() == pytest.approx(
            [4.001 + step / 1e3, 4.001 - step / 1e3], abs=1e-6
        )


def test_expert_bias_selects_but_does_not_weigh():
    router, logits = make_router(**BIASED), randn(16, 4)
    router.expert_bias[:2] = torch.tensor([4.0, 9.0])
    probs, routing_map = router.routing(logits)
    scores = logits[:, :2].sigmoid()
    assert routing_map[:, :2].all()
    torch.testing.assert_close(probs[:, :2], scores / scores.sum(1, keepdim=True))


def test_jitter_is_bounded_and_only_in_training():
    router, inputs = make_router(moe_input_jitter_eps=0.1), []
    router.gating = lambda x: inputs.append(x) or x[..., :4]
    for training in (True, True, False):
        router.train(training)(torch.ones(64, 2, 32))
    assert 0.9 <= inputs[0].min() < 0.901 and 1.099 < inputs[0].max() <= 1.1
    assert not torch.equal(inputs[0], inputs[1]) and (inputs[2] == 1).all()
