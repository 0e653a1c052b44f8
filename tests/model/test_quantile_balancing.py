"""Quantile balancing in one router, against its three rules with full sorts."""

import pytest
import torch
from model_runs import make_config
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from megatron.core._base.errors import ConfigError, UserError
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.router import TopKRouter

EXPERTS, TOPK = 8, 2


def config_with(**fields):
    sizes = {"num_layers": 1, "hidden_size": EXPERTS, "num_attention_heads": 1, "num_moe_experts": EXPERTS}
    return make_config(**sizes | {"moe_router_load_balancing_type": "quantile_balancing"} | fields)


def make_router(**fields):
    """Its input is its logits."""
    router = TopKRouter(config_with(add_bias_linear=False, **fields))
    router.weight.data.copy_(torch.eye(EXPERTS))
    return router


def skewed(tokens, seed, dtype=torch.float32):
    noise = torch.randn(tokens, EXPERTS, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return noise + torch.linspace(-2, 2, EXPERTS)


def by_the_rules(logits, beta):
    """Each token's experts, and each expert's quantile."""
    ordered, experts = (logits - beta).sort(dim=1, descending=True)
    margins = (logits - ordered[:, TOPK, None]).sort(dim=0, descending=True).values
    return experts[:, :TOPK], margins[len(logits) * TOPK // EXPERTS]


WEIGHTS = {
    "softmax": ({}, lambda s, chosen: s.gather(1, chosen).softmax(1)),
    "pre-softmax": ({"moe_router_pre_softmax": True}, lambda s, chosen: s.softmax(1).gather(1, chosen)),
    "scaled sigmoid": (
        {"moe_router_score_function": "sigmoid", "moe_router_topk_scaling_factor": 2.5},
        lambda s, chosen: 2.5 * torch.nn.functional.normalize(s.gather(1, chosen).sigmoid(), p=1),
    ),
}


@pytest.mark.parametrize("ema", [0.0, 0.7])
@pytest.mark.parametrize("score", WEIGHTS)
def test_steps_follow_the_three_rules(score, ema):
    """Of the two micro-batches, the second's choices do not divide evenly."""
    fields, weigh = WEIGHTS[score]
    router = make_router(moe_router_quantile_balancing_ema=ema, params_dtype=torch.float64, **fields)
    beta = torch.zeros(EXPERTS, dtype=torch.float64)
    for step in range(3):
        quantiles = []
        for tokens in (32, 27):
            logits = skewed(tokens, 100 * step + tokens, torch.float64).requires_grad_()
            probs, _ = router(logits)
            chosen, quantile = by_the_rules(logits.detach(), beta)
            expected = torch.zeros_like(probs).scatter(1, chosen, weigh(logits, chosen))
            got, wanted = ([p, *torch.autograd.grad(p.square().sum(), logits)] for p in (probs, expected))
            assert_close(got, wanted, rtol=0, atol=1e-13)
            quantiles.append(quantile)
        router.end_step()
        beta = ema * beta + (1 - ema) * torch.stack(quantiles).mean(0)
        beta -= beta.mean()
        assert_close(router.qb_beta, beta, rtol=0, atol=1e-13)


def test_loads_approach_an_even_share():
    """On fixed logits, each threshold ends at a tie, which may leave its expert one token too many."""
    router, logits, even = make_router(), skewed(1024, 0), 1024 * TOPK / EXPERTS
    misses = []
    for _ in range(40):
        misses.append((router(logits)[1].sum(0) - even).abs().max())
        router.end_step()
    assert misses[0] > 2 * even and misses[-1] < EXPERTS


def beta_after(*passes, **fields):
    router = make_router(**fields)
    for run in passes:
        run(router)
    router.end_step()
    return router.qb_beta


def usual(router):
    router(skewed(32, 0))


def evaluation(router):
    router.eval()(skewed(32, 1))
    router.train()


def only_padding(router):
    router(skewed(32, 1), torch.ones(32, 1, dtype=torch.bool))


def overflow(router):
    router(skewed(32, 1) * torch.nan)


def no_tokens(router):
    router(skewed(0, 1))


def forgotten(router):
    router(skewed(32, 1))
    router.forget_step()


@pytest.mark.parametrize("other", [evaluation, only_padding, overflow, no_tokens, forgotten])
def test_passes_that_do_not_count(other):
    assert not beta_after(other).any()
    assert beta_after(usual).any() and torch.equal(beta_after(other, usual), beta_after(usual))


def test_a_recomputed_pass_counts_once():
    def plain(router):
        router(skewed(32, 1))

    def recomputed(router):
        checkpoint(router, skewed(32, 1), use_reentrant=False)[0].square().sum().backward()

    assert torch.equal(beta_after(usual, recomputed), beta_after(usual, plain))


def test_padding_is_left_out():
    def padded(router):
        router(torch.cat([skewed(32, 0), -9 * skewed(20, 1)]), torch.arange(52)[:, None] >= 32)

    assert torch.equal(beta_after(padded), beta_after(usual))


def test_beta_is_saved_stays_fp32_and_steers_evaluation():
    trained, loaded, logits = make_router(), make_router(), skewed(32, 2).bfloat16()
    usual(trained)
    trained.end_step()
    loaded.load_state_dict(trained.state_dict())
    chosen = loaded.bfloat16().eval()(logits, compact=True)[0]
    assert torch.equal(loaded.qb_beta, trained.qb_beta)
    assert torch.equal(chosen, by_the_rules(logits.float(), trained.qb_beta)[0])
    assert not torch.equal(chosen, by_the_rules(logits.float(), 0)[0])


def test_an_own_loop_must_end_its_steps():
    layer = MoELayer(config_with())
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    layer(skewed(32, 0))[0].sum().backward()
    optimizer.step()
    with pytest.raises(UserError, match="qb_beta never moves without end_step"):
        layer(skewed(32, 0))
    layer.router.end_step()
    layer(skewed(32, 0))


class OwnChoose(TopKRouter):
    def choose(self, logits):
        weights, experts = logits.softmax(1).topk(self.topk)
        return experts, weights


class OwnRouting(TopKRouter):
    def routing(self, logits):
        probs = logits.flatten(0, 1).softmax(1)
        return probs, probs > 0.2


@pytest.mark.parametrize("router", [OwnChoose, OwnRouting])
def test_a_router_that_bypasses_it_is_refused(router):
    with pytest.raises(UserError, match="bypasses --moe-router-load-balancing-type quantile_balancing"):
        MoELayer(config_with(), MoESubmodules(router=router))(skewed(32, 0))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"moe_aux_loss_coeff": 0.01}, "--moe-aux-loss-coeff 0.01 does not combine"),
        ({"moe_router_num_groups": 2, "moe_router_group_topk": 1}, "--moe-router-num-groups 2 does not"),
        ({"moe_router_enable_expert_bias": True}, "--moe-router-enable-expert-bias does not combine"),
        ({"moe_router_topk": EXPERTS}, "nothing to balance"),
        ({"moe_router_quantile_balancing_ema": 1.5}, "at most 1"),
        (
            {
                "moe_router_load_balancing_type": ["aux_loss", "quantile_balancing"],
                "moe_aux_loss_coeff": [1, 0],
            },
            "quantile_balancing alone",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(fields, message):
    with pytest.raises(ConfigError, match=message):
        config_with(**fields)
