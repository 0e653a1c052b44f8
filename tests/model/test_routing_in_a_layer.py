"""What MoELayer makes of its router: compact choices, users' hooks and subclasses, and torch.compile."""

import copy

import pytest
import torch
from model_runs import BIASED, MOE, SWIGLU, TINY, enter, make_config

from megatron.core import tensor_parallel
from megatron.core._base.errors import UserError
from megatron.core._step.microbatches import Microbatch
from megatron.core.transformer.moe._routing import Routing
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from support.ranks import launch


def make_layer(router=TopKRouter, number=None, **fields):
    tensor_parallel.model_parallel_cuda_manual_seed(number or 0)
    return MoELayer(make_config(**TINY | MOE | SWIGLU | fields), MoESubmodules(router=router), number)


def randn(seed=0):
    return torch.randn(12, 3, 32, generator=torch.Generator().manual_seed(seed))


def test_the_dense_pair_is_made_only_for_who_asks(monkeypatch):
    made, as_probs = [], Routing.as_probs
    monkeypatch.setattr(Routing, "as_probs", lambda *arguments: made.append(1) or as_probs(*arguments))
    layer, calls = make_layer(**BIASED, moe_aux_loss_coeff=0.1, moe_expert_capacity_factor=1.0), []
    layer.router.register_forward_pre_hook(lambda *_: calls.append("before"))
    output, _ = layer(randn())
    assert not made and calls == ["before"]
    layer.router.register_forward_hook(lambda _, __, pair: calls.append([x.shape for x in pair]))
    torch.testing.assert_close(layer(randn())[0], output)
    assert made and calls[-1] == [(36, 4)] * 2


def test_a_hook_that_only_looks_changes_no_bit():
    layer = make_layer(**BIASED, moe_router_topk=3, bf16=True, params_dtype=torch.bfloat16)
    output, _ = layer(randn().bfloat16())
    layer.router.register_forward_hook(lambda *_: None)
    assert torch.equal(layer(randn().bfloat16())[0], output)


def to_three_experts(probs, routing_map):
    chosen = torch.tensor([True, True, False, True]).expand_as(routing_map)
    return chosen * torch.tensor([0.5, 0.25, 9, 2]), chosen


class OwnRouting(TopKRouter):
    def routing(self, logits):
        return to_three_experts(*super().routing(logits))


class OwnForward(TopKRouter):
    def forward(self, input):
        return to_three_experts(*super().forward(input))


def change_in_place(router, inputs, pair):
    for old, new in zip(pair, to_three_experts(*pair), strict=True):
        old.copy_(new)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("way", ["routing", "forward", "attribute", "hook", "in place", "global hook"])
def test_the_users_choices_take_effect(way, mode, request):
    layer, x = make_layer({"routing": OwnRouting, "forward": OwnForward}.get(way, TopKRouter)), randn()

    def replace(module, inputs, pair):
        return to_three_experts(*pair) if module is layer.router else None

    if way == "attribute":
        layer.router.routing = lambda logits: to_three_experts(*TopKRouter.routing(layer.router, logits))
    elif way == "global hook":
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(replace).remove)
    elif way in ("hook", "in place"):
        layer.router.register_forward_hook(replace if way == "hook" else change_in_place)
    expected = 0
    for expert, weight in ((0, 0.5), (1, 0.25), (3, 2)):
        gate, up = (x @ layer.experts.linear_fc1.weight[expert].T).chunk(2, -1)
        expected += weight * (gate * gate.sigmoid() * up) @ layer.experts.linear_fc2.weight[expert].T
    with mode():
        torch.testing.assert_close(layer(x)[0], expected)


class WiderOnRankOne(TopKRouter):
    def routing(self, logits):
        pair = super().routing(logits)
        return to_three_experts(*pair) if torch.distributed.get_rank() else pair


def choose_unevenly():
    x = randn(torch.distributed.get_rank())
    alone, _ = make_layer(WiderOnRankOne)(x)
    for dispatcher in ("alltoall", "allgather"):
        layout = enter(f"dp2-ep2-{dispatcher}")
        torch.testing.assert_close(make_layer(WiderOnRankOne, **layout)(x)[0], alone)
        layer = make_layer(**layout)
        plain, _ = layer(x)
        if torch.distributed.get_rank():
            layer.router.register_forward_hook(lambda _, __, pair: (pair[0].clone(), pair[1]))
        torch.testing.assert_close(layer(x)[0], plain)
        layer.router.register_forward_hook(lambda _, __, pair: to_three_experts(*pair))
        with pytest.raises(UserError, match=r"3 experts.*--moe-router-topk 2"):
            layer(x)


def test_ranks_agree_on_the_number_of_choices():
    launch(2, choose_unevenly)


LOSSES = {
    "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss"],
    "moe_aux_loss_coeff": [0.5, 0.3],
    "moe_z_loss_coeff": 0.2,
}
MODES = {
    "losses, bias, groups, shared": LOSSES
    | BIASED
    | {"moe_router_num_groups": 2, "moe_router_group_topk": 1, "moe_shared_expert_intermediate_size": 8},
    "capacity, global loss": BIASED
    | {"moe_expert_capacity_factor": 0.7, "moe_router_load_balancing_type": "global_aux_loss"}
    | {"moe_aux_loss_coeff": 0.5, "calculate_per_token_loss": True},
    "Sinkhorn": {"moe_router_load_balancing_type": "sinkhorn", "moe_z_loss_coeff": 0.2},
    "Triton": LOSSES | BIASED | {"router_kernel": "triton"},
}


def observe(layers, calls, seed, scale):
    """Everything that one micro-batch leaves behind."""
    x, microbatch = randn(seed).requires_grad_(), Microbatch(seed * 3, torch.tensor([scale]).double())
    with microbatch.active():
        output = sum(call(x, padding_mask=randn(seed)[..., 0].T > 1)[0] for call in calls)
    weights = [parameter for layer in layers for parameter in layer.parameters()]
    return {
        "output": output,
        "gradients": torch.autograd.grad(output.square().sum(), [x, *weights]),
        "metrics": dict(microbatch.metrics),
        "routers": [(layer.router.losses, layer.router.local_tokens_per_expert) for layer in layers],
    }


@pytest.mark.parametrize(
    "mode",
    [pytest.param(mode, marks=pytest.mark.more if number else ()) for number, mode in enumerate(MODES)],
)
def test_all_layers_share_one_graph_for_any_routing_and_scale(mode, compiler):
    if mode == "Triton":
        pytest.importorskip("triton")
    eager = [make_layer(number=number, **MODES[mode]) for number in (1, 2, 7)]
    layers = copy.deepcopy(eager)
    compiled = [torch.compile(layer, fullgraph=True, backend=compiler) for layer in layers]
    for seed, scale in enumerate([1.0, 64.0, 0.5]):
        got, expected = observe(layers, compiled, seed, scale), observe(eager, eager, seed, scale)
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
        assert {number for _, number in got["metrics"]} == {1, 2, 7}
        if seed == 1:
            for layer in layers + eager:
                layer.router.end_step()
    assert compiler.frame_count == (2 if "global" in mode else 1)  # A step starts with no earlier counts.


def test_a_router_compiles_with_its_dense_pair(compiler):
    router = make_layer(**LOSSES).router
    compiled = torch.compile(router, fullgraph=True, backend=compiler)
    for seed in range(2):
        torch.testing.assert_close(compiled(randn(seed)), router(randn(seed)))
    assert compiler.frame_count == 1


def test_a_layer_with_the_users_router_compiles(compiler):
    layer = make_layer(OwnRouting)
    torch.testing.assert_close(torch.compile(layer, backend=compiler)(randn()), layer(randn()))


def test_compiled_code_takes_the_loss_scale_that_is_set_when_backward_runs(compiler):
    layer = make_layer(moe_aux_loss_coeff=0.5)
    compiled, grads = torch.compile(layer, fullgraph=True, backend=compiler), []
    for scale in (1.0, 4.0, torch.tensor(16.0)):
        output, _ = compiled(randn())
        MoEAuxLossAutoScaler.set_loss_scale(scale)
        grads.append(torch.autograd.grad(0 * output.sum(), layer.router.weight)[0] / scale)
    assert grads[0].any() and compiler.frame_count == 1
    torch.testing.assert_close(grads[1:], grads[:1] * 2)


@pytest.mark.parametrize("where", ["around", "torch's around", "inside"])
def test_recomputing_compiled_code_counts_once(where, compiler):
    layer = make_layer(**BIASED, moe_aux_loss_coeff=0.5)
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    x = randn().requires_grad_()
    if where == "around":
        output, _ = tensor_parallel.checkpoint(compiled, False, x)
    elif where == "inside":
        recomputed = torch.compile(tensor_parallel.checkpoint, fullgraph=True, backend=compiler)
        with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
            output, _ = recomputed(layer, False, x)
    else:
        output, _ = torch.utils.checkpoint.checkpoint(compiled, x, use_reentrant=False)
    output.sum().backward()
    assert layer.router.local_tokens_per_expert.sum() == 36 * 2


def test_recomputing_compiled_code_sees_the_global_load_of_the_first_pass(compiler):
    eager = make_layer(moe_router_load_balancing_type="global_aux_loss", moe_aux_loss_coeff=10.0)
    layer = copy.deepcopy(eager)
    compiled, total = torch.compile(layer, fullgraph=True, backend=compiler), 0
    for seed in range(2):
        x = randn(seed).requires_grad_()
        with Microbatch().active():
            total += eager(x)[0].sum() + tensor_parallel.checkpoint(compiled, False, x)[0].sum()
    total.backward()
    torch.testing.assert_close(layer.router.weight.grad, eager.router.weight.grad)
