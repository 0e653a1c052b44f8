"""A router of one's own in a layer: `choose`, its losses and metrics, its parameters, and its mistakes."""

import copy

import pytest
import torch
from model_runs import BIASED, MOE, SWIGLU, TINY, enter, make_config
from torch.testing import assert_close

from megatron.core._base.errors import UserError
from megatron.core._parallel import context_parallel
from megatron.core._step.microbatches import Microbatch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.moe._router_class import router_class
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.router import TopKRouter
from support.own_routers import Everything, Threshold
from support.ranks import launch

X = torch.randn(12, 3, 32, generator=torch.Generator().manual_seed(0))
PADDING = X[..., 0].T > 0.8


def make_layer(router=TopKRouter, number=None, seed=0, **fields):
    model_parallel_cuda_manual_seed(seed)
    return MoELayer(make_config(**TINY | MOE | SWIGLU | fields), MoESubmodules(router=router), number)


def choosing(function):
    """A class called Mine, whose `choose` is `function(router, logits, experts, weights)` of ours."""

    class Mine(TopKRouter):
        def choose(self, logits):
            experts, weights = super().choose(logits)
            return function(self, logits, experts, weights)

    return Mine


def results(layer, call=None, x=X):
    output, _ = (layer if call is None else call)(x, padding_mask=PADDING)
    gradients = torch.autograd.grad(output.float().square().sum(), list(layer.parameters()))
    return output, gradients, layer.router.losses, layer.router.metrics


@pytest.mark.parametrize(
    "fields",
    [
        {"moe_aux_loss_coeff": 0.5, "moe_z_loss_coeff": 0.1, "moe_expert_capacity_factor": 0.7},
        {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.5} | BIASED,
        {"moe_router_num_groups": 2, "moe_router_group_topk": 1, "moe_router_topk_scaling_factor": 2.0},
        {"moe_router_load_balancing_type": "sinkhorn", "moe_z_loss_coeff": 0.1},
    ],
)
def test_our_choose_is_what_our_router_does(fields):
    passing_on = choosing(lambda router, logits, experts, weights: (experts, weights))
    assert_close(results(make_layer(passing_on, **fields)), results(make_layer(**fields)))


def test_balancing_the_bias_and_the_capacity_follow_the_choices():
    def worst_two(router, logits, experts, weights):
        return logits.topk(2, largest=False).indices.int(), weights

    layer = make_layer(choosing(worst_two), **BIASED, moe_aux_loss_coeff=1.0)
    layer(X, padding_mask=PADDING)
    logits = (X @ layer.router.weight.T)[~PADDING.T]
    counts = logits.topk(2, largest=False).indices.flatten().bincount(minlength=4)
    probs = logits.sigmoid() / logits.sigmoid().sum(-1, keepdim=True)
    assert_close(
        layer.router.losses["load_balancing_loss"], 4 * (probs.mean(0) * counts / counts.sum()).sum()
    )
    assert torch.equal(layer.router.local_tokens_per_expert, counts)

    to_the_first = choosing(lambda router, logits, _, weights: (torch.arange(2).expand(36, 2), weights))
    _, routing_map = make_layer(to_the_first, moe_expert_capacity_factor=1.0).router(X)
    assert routing_map.sum(0).tolist() == [18, 18, 0, 0]


def test_an_added_loss_has_the_value_and_gradient_of_its_formula_without_the_padding():
    layer, microbatch = make_layer(Threshold, 5), Microbatch(0, torch.tensor([8.0]))
    router = layer.router
    with microbatch.active():
        output, _ = layer(X, padding_mask=PADDING)
    probs = (X @ router.weight.T / router.temperature).softmax(-1)[~PADDING.T]
    expected = -probs.square().sum(-1).mean()
    assert_close(dict(microbatch.metrics), {("sharpness", 5): expected})
    assert_close(router.losses, {"sharpness": expected})
    parameters = [router.weight, router.temperature]
    gradients = torch.autograd.grad(0 * output.sum(), parameters)
    assert_close(gradients, torch.autograd.grad(8 * 0.01 * expected, parameters), rtol=1e-4, atol=1e-8)
    layer.eval()(X)
    assert not router.losses


@pytest.mark.parametrize("method", ["gating", "routing", "forward"])
def test_a_loss_can_be_added_anywhere_in_the_pass(method):
    def adding(self, tensor):
        result = getattr(TopKRouter, method)(self, tensor)
        self.add_loss("size", self.weight.square().sum().expand(12, 3), coefficient=0.5)
        return result

    layer = make_layer(type("Mine", (TopKRouter,), {method: adding}))
    (0 * layer(X)[0].sum()).backward()
    assert_close(layer.router.weight.grad, layer.router.weight)
    assert list(layer.router.losses) == ["size"]


def test_own_parameters_start_from_the_seed_alone_and_differ_between_layers():
    def start(seed, torch_seed):
        with torch.random.fork_rng():
            state = torch.manual_seed(torch_seed).get_state()
            first = make_layer(Everything, seed=seed)
            second = MoELayer(first.config, MoESubmodules(router=Everything))
            assert torch.equal(torch.get_rng_state(), state)
        return [{"mix": layer.router.mix.weight, "offset": layer.router.offset} for layer in (first, second)]

    first, second = start(1, 1)
    assert_close(start(1, 2), [first, second], rtol=0, atol=0)
    assert not any(torch.equal(first[key], other[key]) for key in first for other in (second, start(2, 1)[0]))
    assert torch.equal(make_layer(Everything).router.weight, make_layer().router.weight)


def test_own_parameters_take_the_models_device_and_precision():
    router = make_layer(Everything, params_dtype=torch.float64).router
    assert {tensor.dtype for tensor in router.state_dict().values()} == {torch.float64}
    with torch.device("meta"):
        planned = make_layer(Everything, moe_router_topk=4)
    assert all(tensor.is_meta for tensor in planned.state_dict().values())
    exact = make_layer(Everything, moe_router_topk=4)
    planned.load_state_dict(exact.state_dict(), assign=True)
    assert_close(results(planned), results(exact))
    half = make_layer(Everything, moe_router_topk=4, bf16=True, params_dtype=torch.bfloat16)
    assert half.router.mix.weight.dtype == torch.bfloat16
    assert torch.equal(half.router.offset, exact.router.offset)
    for got, expected in zip(results(half, x=X.bfloat16())[1], results(exact)[1], strict=True):
        assert (got - expected).norm() < 0.1 * expected.norm()


@pytest.mark.more
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layers_with_an_own_router_share_one_graph(dtype, compiler):
    for number in (1, 2):
        eager = make_layer(Everything, number, seed=number, params_dtype=dtype, moe_aux_loss_coeff=0.1)
        layer = copy.deepcopy(eager)
        compiled = torch.compile(layer, fullgraph=True, backend=compiler)
        for _ in range(2):
            assert_close(results(layer, compiled, X.to(dtype)), results(eager, x=X.to(dtype)))
    assert compiler.frame_count == 1


@pytest.mark.more
def test_compiled_code_checks_the_choices_too(compiler):
    layer = make_layer(choosing(lambda router, logits, experts, weights: (experts + 4, weights)))
    with pytest.raises(UserError, match="out of range"):
        torch.compile(layer, fullgraph=True, backend=compiler)(X)


class Unplaced(Threshold):
    def __init__(self, config):
        super().__init__(config)


def test_a_constructor_that_takes_no_place_still_reports_under_its_layer():
    with (microbatch := Microbatch()).active():
        make_layer(Unplaced, 3)(X)
    assert list(microbatch.metrics) == [("sharpness", 3)]


def gather_in_each_layout():
    for layout in ("cp4", "tp4-sp", "tp2-sp-cp2"):
        router = make_layer(**enter(layout)).router
        groups, whole = router.pg_collection, torch.arange(48).view(16, 3, 1)
        own = context_parallel.own_tokens(whole, 0, groups.cp).chunk(groups.tp.size())[groups.tp.rank()]
        with router.routing_pass(own, None):
            assert torch.equal(router.all_tokens(own.flatten()), whole.flatten())
            assert torch.equal(router.all_tokens(own.flatten() > 20), whole.flatten() > 20)
            assert torch.equal(router.own_tokens(whole.flatten()), own.flatten())
    with pytest.raises(UserError, match="Unplaced runs on other process groups"):
        MoELayer(make_config(**TINY | MOE), MoESubmodules(router=Unplaced), 1, ProcessGroupCollection())


@pytest.mark.more
def test_all_tokens_come_in_the_order_of_one_process():
    launch(4, gather_in_each_layout)


@pytest.mark.parametrize(
    ("spoil", "rule"),
    [
        (lambda e, w: e, r"a tensor of shape \[36, 2\]; it must return two tensors"),
        (lambda e, w: None, "None; it must return two tensors"),
        (lambda e, w: (e.tolist(), w), "a list of 36 as experts"),
        (lambda e, w: (e[:, :1], w[:, :1]), r"a tensor of shape \[36, 1\] as experts.*here \[36, 2\]"),
        (lambda e, w: (e, w.T), r"a tensor of shape \[2, 36\] as weights"),
        (lambda e, w: (w, e), "experts of torch.float32.*must be integers and come first"),
        (lambda e, w: (e > 0, w), "experts of torch.bool"),
        (lambda e, w: (e.to("meta"), w), "experts on meta"),
        (lambda e, w: (e + 1, w), "an expert out of range; experts are numbered 0 to 3"),
        (lambda e, w: (e - 1, w), "an expert out of range"),
        (lambda e, w: (e.clamp(max=2), w), "one expert twice"),
        (lambda e, w: (e, w / 0), "NaN or infinite weights"),
    ],
)
def test_a_wrong_choice_is_named_whenever_it_comes(spoil, rule):
    def from_the_second_pass(router, logits, experts, weights):
        return spoil(experts, weights) if router.is_spoilt else (experts, weights)

    layer = make_layer(choosing(from_the_second_pass), moe_aux_loss_coeff=0.1)
    layer.router.is_spoilt = False
    expected, _ = layer(X)
    layer.router.is_spoilt = True
    with pytest.raises(UserError, match=f"Mine.choose returned {rule}"):
        layer(X)
    layer.router.is_spoilt = False
    assert torch.equal(layer(X)[0], expected)


def test_an_overflow_before_the_router_is_not_its_fault():
    assert make_layer(Threshold)(X / 0)[0].isnan().all()


@pytest.mark.parametrize(
    ("add", "rule"),
    [
        (lambda r, z: r.add_loss("a", z.mean()), r"add_loss\('a'\) got a tensor of shape \[\].*each token"),
        (lambda r, z: r.add_loss("a", z), r"add_loss\('a'\) got a tensor of shape \[36, 4\]"),
        (lambda r, z: r.add_metric("a", "x"), r"add_metric\('a'\) got a value of type str"),
        (lambda r, z: r.add_loss("a", z.argmax(1)), "add_loss.*must be floating point"),
        (lambda r, z: r.add_loss("a", z[:, 0] / 0), "add_loss got values that are not finite"),
        (lambda r, z: r.add_loss("a", z[:, 0], coefficient="1"), "add_loss.*one finite number"),
        (lambda r, z: r.add_loss("a", z[:, 0], coefficient=float("nan")), "add_loss.*one finite number"),
        (lambda r, z: r.add_metric(3, z[:, 0]), "add_metric.*needs a name"),
        (lambda r, z: r.add_metric("a: b", z[:, 0]), "add_metric.*needs a name"),
        (lambda r, z: r.add_loss("z_loss", z[:, 0]), "add_loss.*built-in field"),
        (lambda r, z: [r.add_loss("a", z[:, 0]), r.add_metric("a", z[:, 0])], "add_metric.*twice"),
    ],
)
def test_a_wrong_loss_or_metric_is_named(add, rule):
    def adding(router, logits, experts, weights):
        add(router, logits)
        return experts, weights

    with pytest.raises(UserError, match=f"Mine.{rule}"):
        make_layer(choosing(adding))(X)


class Bypassing(TopKRouter):
    def routing(self, logits):
        probs = logits.flatten(0, 1).softmax(-1)
        return probs, probs == probs.amax(-1, keepdim=True)


class CallingSuper(TopKRouter):
    def routing(self, logits):
        probs, routing_map = super().routing(logits)
        return 2 * probs, routing_map


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"moe_aux_loss_coeff": 0.1}, "--moe-aux-loss-coeff"),
        ({"moe_z_loss_coeff": 0.1}, "--moe-z-loss-coeff"),
        ({"moe_router_load_balancing_type": "sinkhorn"}, "--moe-router-load-balancing-type sinkhorn"),
        (BIASED, "--moe-router-enable-expert-bias"),
        ({"moe_expert_capacity_factor": 1.0}, "--moe-expert-capacity-factor"),
    ],
)
def test_a_flag_that_an_override_would_bypass_is_an_error(fields, flag):
    with pytest.raises(UserError, match=f"Bypassing bypasses {flag},"):
        make_layer(Bypassing, **fields)(X)
    assert_close(make_layer(CallingSuper, **fields)(X)[0], 2 * make_layer(**fields)(X)[0])
    assert make_layer(Bypassing)(X)[0].any()


def test_a_choose_that_ignores_sinkhorn_is_an_error():
    with pytest.raises(UserError, match=r"Threshold\.choose bypasses .* sinkhorn"):
        make_layer(Threshold, moe_router_load_balancing_type="sinkhorn")(X)


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("support.own_routers", "is not of the form MODULE:CLASS"),
        ("support.own_routers:Missing", "cannot be found"),
        ("no_such_module:Router", "cannot be imported"),
        ("support.own_routers:flag", "must be a subclass of"),
        ("torch.nn:Linear", "must be a subclass of"),
    ],
)
def test_a_class_that_will_not_do_is_named(name, rule):
    with pytest.raises(UserError, match=f"--moe-router-class {name} {rule}"):
        router_class(make_config(**TINY | MOE, moe_router_class=name))


def test_the_flag_and_the_spec_must_agree():
    named = {"moe_router_class": "support.own_routers:Threshold"}
    for in_spec in (TopKRouter, Threshold, ModuleSpec(Threshold)):
        assert type(make_layer(in_spec, **named).router) is Threshold
    with pytest.raises(UserError, match=r"Threshold names one router.*another, Everything"):
        make_layer(Everything, **named)
