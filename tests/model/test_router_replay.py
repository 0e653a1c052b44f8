"""Router replay in one layer, against the formulas written out."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from model_runs import MOE, SWIGLU, TINY, make_config

from megatron.core import tensor_parallel
from megatron.core._base.errors import UserError
from megatron.core.models.gpt._builder import outline
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from support.own_routers import Everything, Lopsided, Threshold

RECORD, FORWARD, BACKWARD = RouterReplayAction
TOKENS, EXPERTS = 12, 4
SIGMOID = {"moe_router_score_function": "sigmoid"}


@pytest.fixture(autouse=True)
def no_other_routers():
    RouterReplay.clear_global_router_replay_instances()
    yield
    RouterReplay.clear_global_router_replay_instances()


def make_layer(router=TopKRouter, **fields):
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    plain = {"moe_aux_loss_coeff": 0, "moe_z_loss_coeff": None, "moe_enable_routing_replay": True}
    config = make_config(**TINY | MOE | SWIGLU | plain | fields)
    return MoELayer(config, MoESubmodules(router=router), 3).double()


def inputs(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(TOKENS // 2, 2, 32, generator=generator, dtype=torch.float64).requires_grad_()


def routes(seed=0):
    return torch.rand(TOKENS, EXPERTS, generator=torch.Generator().manual_seed(seed)).argsort()[:, :2]


def replay(experts):
    RouterReplay.set_replay_data([experts])
    RouterReplay.set_global_router_replay_action(FORWARD)


def shares(scores):
    return scores / scores.sum(1, keepdim=True)


def over_the_chosen(z, experts):
    return z.gather(1, experts).softmax(1)


def over_all(z, experts):
    return z.softmax(1).gather(1, experts)


def by_sigmoid(z, experts):
    return shares(z.sigmoid().gather(1, experts))


WAYS = {
    "softmax": ({}, over_the_chosen),
    "pre-softmax": (
        {"moe_router_pre_softmax": True, "moe_router_topk_scaling_factor": 2.5},
        lambda z, experts: 2.5 * over_all(z, experts),
    ),
    "bias": (SIGMOID | {"moe_router_enable_expert_bias": True}, by_sigmoid),
    "groups": (SIGMOID | {"moe_router_num_groups": 2, "moe_router_group_topk": 1}, by_sigmoid),
    "sqrtsoftplus": (
        {"moe_router_score_function": "sqrtsoftplus"},
        lambda z, experts: shares(F.softplus(z).sqrt().gather(1, experts)),
    ),
    "sinkhorn": ({"moe_router_load_balancing_type": "sinkhorn"}, over_all),
    "quantiles": ({"moe_router_load_balancing_type": "quantile_balancing"}, over_the_chosen),
    "own choose": ({"router": Threshold}, over_all),
}


@pytest.mark.parametrize("way", WAYS)
def test_given_experts_are_weighed_by_the_current_logits(way):
    fields, formula = WAYS[way]
    router, x, experts = make_layer(**fields).router, inputs(), routes()
    router.add_loss = lambda *_, **__: None
    replay(experts.to(torch.uint8))
    probs, routing_map = router(x)
    z = F.linear(x.flatten(0, 1), router.weight, router.bias)
    expected = torch.zeros_like(z).scatter(1, experts, formula(z, experts))
    assert torch.equal(routing_map, expected > 0)
    torch.testing.assert_close(probs, expected)
    slopes = torch.arange(EXPERTS).expand_as(z).double()
    found, wanted = (torch.autograd.grad(p, [x, router.weight], slopes) for p in (probs, expected))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    "fields",
    [
        *(fields for fields, _ in WAYS.values()),
        {"router": Lopsided},
        {"moe_expert_capacity_factor": 0.5, "moe_aux_loss_coeff": 0.1},
    ],
)
def test_replaying_a_record_repeats_the_pass(fields):
    layer, x = make_layer(**fields), inputs()
    results = []
    for action in None, RECORD, FORWARD:
        RouterReplay.set_global_router_replay_action(action)
        output, _ = layer(x)
        results.append((output, *torch.autograd.grad(output.square().sum(), [x, layer.router.weight])))
        if action is RECORD:
            RouterReplay.set_replay_data(RouterReplay.get_recorded_data())
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
    torch.testing.assert_close(results[2], results[0], rtol=1e-12, atol=1e-15)


def test_the_loss_counts_the_plain_choices_and_the_bias_the_replayed_ones_that_fit():
    balancing = {"moe_router_enable_expert_bias": True, "moe_aux_loss_coeff": 0.1}
    router = make_layer(**SIGMOID, **balancing, moe_expert_capacity_factor=1.5).router
    router(inputs())
    free_loss = router.losses["load_balancing_loss"]
    router.forget_step()
    replay(torch.tensor([3, 1]).expand(TOKENS, 2))
    router(inputs())
    assert router.losses["load_balancing_loss"] == free_loss
    assert router.local_tokens_per_expert.tolist() == [0, 9, 0, 9]


def ours(function, x):
    return tensor_parallel.checkpoint(function, False, x)


def torchs(function, x):
    return torch.utils.checkpoint.checkpoint(function, x, use_reentrant=False)


def nested(function, x):
    return ours(lambda y: ours(function, y.sin().asin()).sin().asin(), x)


@pytest.mark.parametrize(
    ("checkpoint", "later_action"),
    [(ours, None), (ours, RECORD), (ours, FORWARD), (ours, BACKWARD), (nested, FORWARD), (torchs, BACKWARD)],
)
def test_a_recomputation_takes_the_experts_of_its_own_pass(checkpoint, later_action):
    layer, x = make_layer(), (inputs() / 4).detach().requires_grad_()

    def gradients(run):
        RouterReplay.clear_global_indices()
        outputs, reused = [], routes()
        for seed in range(3):
            replay(routes(seed) if checkpoint is torchs else reused.copy_(routes(seed)))
            outputs.append(run(lambda y: layer(y)[0], x))
        RouterReplay.set_global_router_replay_action(later_action)
        return [torch.autograd.grad(output.square().sum(), [x, layer.router.weight]) for output in outputs]

    torch.testing.assert_close(gradients(lambda function, y: function(y)), gradients(checkpoint))
    assert not layer.router.router_replay.replay_backward_list
    assert RouterReplay.get_recorded_data() == [None]


def test_a_recomputation_of_a_free_pass_stays_free():
    layer, x = make_layer(), inputs()
    expected = torch.autograd.grad(layer(x)[0].square().sum(), x)
    output = ours(lambda y: layer(y)[0], x)
    replay(routes())
    torch.testing.assert_close(torch.autograd.grad(output.square().sum(), x), expected)


def with_row(values):
    return routes().index_put((torch.tensor(5),), torch.tensor(values))


@pytest.mark.parametrize(
    ("experts", "message"),
    [
        (routes()[:6], r"shape \[6, 2\] to replay; it needs one of shape \[12, 2\]"),
        (routes()[:, :1], r"shape \[12, 1\]"),
        (routes().tolist(), "a list of 12"),
        (routes().float(), "torch.float32 to replay; they must be integers"),
        (with_row([0, 4]), r"\[0, 4\] to replay for token 5; they must be from 0 to 3"),
        (with_row([-1, 2]), "from 0 to 3"),
        (with_row([2, 2]), r"\[2, 2\] to replay for token 5; they must differ"),
        (None, "has no experts to replay"),
    ],
)
def test_bad_data_is_an_error_that_names_the_layer(experts, message):
    layer = make_layer()
    replay(experts)
    with pytest.raises(UserError, match=f"layer 3 .*{message}"):
        layer(inputs())


def test_padding_may_hold_anything():
    layer, is_padding = make_layer(), (torch.arange(TOKENS) == 5).view(-1, 2)
    outputs = []
    for experts in routes(), with_row([0, 0]), with_row([-1, 99]):
        replay(experts)
        outputs.append(layer(inputs(), padding_mask=is_padding.T)[0][~is_padding])
    torch.testing.assert_close(outputs[1:], outputs[:1] * 2)


def test_the_queue_is_taken_in_order_until_it_is_used_up():
    router = make_layer().router
    for seed in range(2):
        replay(routes(seed))
    RouterReplay.set_global_router_replay_action(BACKWARD)
    for seed in range(2):
        assert torch.equal(router(inputs(), compact=True)[0], routes(seed))
    with pytest.raises(UserError, match="queue is used up"):
        router(inputs())


def test_other_mistakes_are_errors():
    layer = make_layer()
    with pytest.raises(UserError, match="data for 2 layers, but this process has built 1"):
        RouterReplay.set_replay_data([routes(), routes()])
    with pytest.raises(UserError, match="'record' is no action"):
        RouterReplay.set_global_router_replay_action("record")
    RouterReplay.set_global_router_replay_action(RECORD)
    RouterReplay.set_global_static_buffers(torch.zeros(TOKENS - 1, 1, 2, dtype=torch.int32))
    with pytest.raises(UserError, match=r"cannot hold a record of shape \[12, 2\]"):
        layer(inputs())


def test_a_record_goes_into_the_static_buffer():
    router, buffer = make_layer().router, torch.full((TOKENS + 1, 1, 2), -1)
    RouterReplay.set_global_router_replay_action(RECORD)
    RouterReplay.set_global_static_buffers(buffer)
    experts, _ = router(inputs(), compact=True)
    assert buffer[:, 0].tolist() == [*experts.tolist(), [-1, -1]]


class Shifted(TopKRouter):
    def choose(self, logits):
        experts, weights = super().choose(logits)
        return (experts + 1) % EXPERTS, weights


class Bypassing(TopKRouter):
    def routing(self, logits):
        return topk_routing_with_score_function(logits.flatten(0, 1), self.topk)


@pytest.mark.parametrize(
    ("router", "message"),
    [
        (Everything, "Everything.choose does not follow router replay"),
        (Shifted, "Shifted.choose does not follow router replay"),
        (Bypassing, "Bypassing bypasses --moe-enable-routing-replay"),
    ],
)
def test_a_router_that_would_ignore_the_experts_is_refused(router, message):
    layer = make_layer(router).eval()
    replay(routes())
    with pytest.raises(UserError, match=message):
        layer(inputs())


def test_only_the_models_own_routers_are_listed():
    layer = make_layer()
    outline(GPTConfig.around(layer.config, 8).with_vocabulary(32))
    copy.deepcopy(layer)
    make_layer(moe_enable_routing_replay=False)
    assert RouterReplay.global_router_replay_instances == [layer.router.router_replay]


@pytest.mark.more
def test_a_compiled_layer_follows_new_experts(compiler):
    layer = make_layer()
    compiled = torch.compile(layer, backend=compiler)
    for seed in range(2):
        replay(routes(seed))
        torch.testing.assert_close(compiled(inputs()), layer(inputs()))
    assert compiler.frame_count
