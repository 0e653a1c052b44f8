"""The router's and the dispatcher's Triton kernels, interpreted, against formulas written token by token."""

import dataclasses
import math
from pkgutil import resolve_name

import pytest
import torch

from megatron.core._kernels._proof.case import Workload
from megatron.core._kernels._proof.comparison import fault
from megatron.core._kernels._proof.routing import DispatchCase, RouterCase
from megatron.core._kernels.dispatch import ExpertRanks, new_route
from megatron.core._kernels.router import LOSSES, Rule, losses_and_slopes, route

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, on masked lanes.

CPU = torch.device("cpu")
KERNELS = ["torch", "triton"]
RULES = {
    "softmax": (8, False, Rule(2)),
    "pre-softmax": (5, False, Rule(1, pre_softmax=True, factor=2.5)),
    "softmax in groups": (12, False, Rule(3, groups=3, chosen_groups=2, scored_per_group=1)),
    "sigmoid, top-1": (6, True, Rule(1, "sigmoid")),
    "sigmoid in groups": (18, True, Rule(4, "sigmoid", False, 2.5, 3, 2, 2)),
    "every expert": (3, False, Rule(3, "sigmoid")),
}
COEFFICIENTS = dict(zip(LOSSES, (0.3, 0.7, 0.2), strict=True))


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def best(values, count, among=None):
    return sorted(among or range(len(values)), key=lambda index: -values[index].item())[:count]


def one_token(z, bias, rule):
    scores = z.sigmoid() if rule.score == "sigmoid" else z.softmax(0) if rule.pre_softmax else z
    merit, size = scores + bias, len(z) // rule.groups
    of_groups = [sum(group[best(group, rule.scored_per_group)]) for group in merit.split(size)]
    open_groups = best(of_groups, rule.chosen_groups)
    experts = best(merit, rule.topk, [e for e in range(len(z)) if e // size in open_groups])
    weights = scores[experts]
    if rule.score == "sigmoid" and rule.topk > 1:
        weights = weights / weights.sum()
    elif rule.score == "softmax" and not rule.pre_softmax:
        weights = weights.softmax(0)
    return experts, rule.factor * weights


def balance(logits, rule):
    scores = logits.sigmoid() if rule.score == "sigmoid" else logits.exp()
    load = torch.tensor([e for z in logits for e in best(z, rule.topk)]).bincount(minlength=logits.shape[1])
    return logits.shape[1] * ((scores / scores.sum(1, keepdim=True)).mean(0) * load / load.sum()).sum()


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", RULES)
def test_choices_weights_losses_and_gradients(name, kernel, nan_buffers):
    count, has_bias, rule = RULES[name]
    logits, bias = (2 * randn(37, 3, count)).requires_grad_(), 0.2 * randn(count, seed=1) * has_bias
    padding, d_weights = randn(37, 3, seed=2) > 0.5, randn(111, rule.topk, seed=3)
    padding[:, 1] = True

    exact = logits.double()
    experts, weights = zip(*(one_token(z, bias, rule) for z in exact.flatten(0, 1)), strict=True)
    real = [exact[~padding[:, index], index] for index in (0, 2)]
    losses = [
        balance(torch.cat(real), rule),
        sum(balance(sequence, rule) for sequence in real) / 2,
        torch.cat(real).logsumexp(1).square().mean(),
    ]
    total = sum(100 * c * loss for c, loss in zip(COEFFICIENTS.values(), losses, strict=True))
    expected = torch.autograd.grad(total + (torch.stack(weights) * d_weights).sum(), logits)

    ids, got, sums = route(logits, bias if has_bias else None, padding.flatten(), rule, list(LOSSES), kernel)
    values, slopes = losses_and_slopes(sums, rule.topk, COEFFICIENTS, kernel)
    assert ids.tolist() == list(experts)
    torch.testing.assert_close(got, torch.stack(weights).float())
    torch.testing.assert_close(list(values.values()), [loss.float() for loss in losses])
    torch.testing.assert_close(torch.autograd.grad([got, sums], logits, [d_weights, 100 * slopes]), expected)


@pytest.mark.parametrize("name", RULES)
def test_ties_go_to_the_lowest_expert_and_nan_reaches_the_weights(name):
    count, _, rule = RULES[name]
    logits = torch.zeros(5, 1, count, dtype=torch.bfloat16)
    logits[1], logits[2, 0, -1], logits[3], logits[4, 0, 1:] = math.nan, math.nan, -math.inf, -math.inf
    ids, weights, _ = route(logits, None, None, rule, [], "triton")
    assert ids[0].tolist() == list(range(rule.topk))
    assert all(len(set(row) & set(range(count))) == rule.topk for row in ids.tolist())
    assert weights[1].isnan().all() and weights[2].isnan().any() and weights[[0, 4]].isfinite().all()


def test_no_tokens():
    logits = torch.zeros(0, 1, 8, requires_grad=True)
    ids, weights, sums = route(logits, None, None, Rule(2), list(LOSSES), "triton")
    values, _ = losses_and_slopes(sums, 2, COEFFICIENTS, "triton")
    assert ids.shape == (0, 2) and not any(values.values())
    assert torch.autograd.grad(weights.sum(), logits)[0].shape == logits.shape


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("ranks", [ExpertRanks(2, 5), ExpertRanks(4, 3, 2), ExpertRanks(4, 3, 2, False)])
@pytest.mark.parametrize("count", [0, 1100])
def test_rows_go_by_rank_then_token_and_are_summed_by_rank(count, ranks, kernel):
    ids = randn(count, ranks.local_experts * ranks.owners).topk(3).indices
    ids[randn(count, 3, seed=1) > 0.5] = -1
    owners = [r // ranks.sharers if ranks.sharers_adjoin else r % ranks.owners for r in range(ranks.size)]
    choices = [(ids // ranks.local_experts == owner).sum(1) for owner in owners]
    visitors = [each.nonzero().flatten() for each in choices]
    route = new_route(ids, ranks, kernel)
    assert route.counts.tolist() == [[len(v), c.sum()] for v, c in zip(visitors, choices, strict=True)]
    route.place(sum(map(len, visitors)))
    tokens, answers = randn(count, 3, seed=2), [randn(len(v), 3, seed=r) for r, v in enumerate(visitors)]
    total = torch.zeros(count, 3)
    for own, answer in zip(visitors, answers, strict=True):
        total[own] += answer
    assert torch.equal(route.gather(tokens), tokens[torch.cat(visitors)])
    assert torch.equal(route.combine(torch.cat(answers)), total)


def router_case(name, dtype=torch.bfloat16, router_dtype=None):
    count, has_bias, rule = RULES[name]
    return RouterCase(
        dtype=dtype, router_dtype=router_dtype, experts=count, has_bias=has_bias, **rule._asdict()
    )


DISPATCH = DispatchCase(
    dtype=torch.bfloat16, router_dtype=None, topk=3, hidden=13, local_experts=2, owners=3, sharers=2
)


@pytest.mark.parametrize(
    "case",
    [
        router_case("softmax"),
        router_case("pre-softmax", torch.float16),
        router_case("sigmoid in groups", router_dtype="fp32"),
        router_case("every expert", torch.float32),
        DISPATCH,
    ],
    ids=lambda case: case.operation,
)
def test_the_kernels_pass_their_proofs(case):
    assert fault(case, "triton", CPU, Workload(20, 2)) is None


@pytest.mark.parametrize("count", [8, 512, 1024])
def test_a_proofs_tokens_differ_and_have_no_ties(count):
    case = dataclasses.replace(router_case("softmax"), experts=count, topk=min(count // 2, 16))
    leading = case._logits(200, None, CPU).topk(case.topk + 1)
    assert (leading.values.diff() < 0).all() and len(leading.indices.unique(dim=0)) > 150


def spoiling(function, result):
    def spoiled(*arguments):
        results = function(*arguments)
        target = results if result is None else results[result]
        target[-1] = target[0] + 1
        return results

    return spoiled


@pytest.mark.parametrize(
    ("owner", "function", "result"),
    [
        ("router", "route", 1),
        ("router", "route", 2),
        ("router", "route_backward", None),
        ("router", "losses_and_slopes", 0),
        ("router", "losses_and_slopes", 1),
        ("dispatch.TritonRoute", "unpack", 2),
        ("dispatch.TritonRoute", "combine", None),
    ],
)
def test_the_proofs_see_one_wrong_row(owner, function, result, monkeypatch):
    path = f"megatron.core._kernels._triton.{owner}.{function}"
    monkeypatch.setattr(path, spoiling(resolve_name(path), result))
    case = router_case("softmax") if owner == "router" else DISPATCH
    assert "is off by" in fault(case, "triton", CPU, Workload(20, 2))
