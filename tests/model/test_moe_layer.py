"""MoELayer as a plain module: no process group, ordinary gradients."""

import copy
import runpy

import pytest
import torch
import torch.nn.functional as F
from model_runs import BIASED, MOE, SWIGLU, TINY, assert_same, make_config

from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer.moe.moe_layer import MoELayer
from support.reference import ROOT

X = torch.randn(12, 3, 32, generator=torch.Generator().manual_seed(0))


def make_layer(**fields):
    return MoELayer(make_config(**TINY | MOE | fields))


def loop_over_experts(layer, x):
    probs, _ = layer.router(x)
    first, second = layer.experts.linear_fc1, layer.experts.linear_fc2
    total = 0
    for e in range(4):
        inner = F.gelu(F.linear(x, first.weight[e], first.bias[e]))
        total += probs[:, e].view(12, 3, 1) * F.linear(inner, second.weight[e], second.bias[e])
    return total


@pytest.mark.parametrize("kernel", ["auto", "grouped_mm", "torch"])
@pytest.mark.parametrize("capacity", [None, 0.5])
def test_uneven_groups_in_nan_filled_memory_equal_a_loop(kernel, capacity, nan_buffers):
    layer = make_layer(moe_kernel=kernel, moe_expert_capacity_factor=capacity)
    with torch.no_grad():
        layer.router.bias.copy_(torch.tensor([2.0, -50, 0, -1]))  # Expert 1 stays idle.
        for projection in layer.experts.children():
            projection.bias.copy_(X.flatten()[: projection.bias.numel()].view(4, -1))
    x = X.clone().requires_grad_()
    inputs = {"x": x, **dict(layer.named_parameters())}

    def run(function):
        output = function(x)
        grads = torch.autograd.grad(output, list(inputs.values()), X)
        return dict(zip(inputs, grads, strict=True), output=output)

    got = run(lambda x: layer(x)[0])
    assert_same(got, run(lambda x: loop_over_experts(layer, x)), 1e-5)
    assert not got["experts.linear_fc1.weight"][1].any()


def test_layers_start_different_and_repeat_with_the_seed():
    def build(seed):
        model_parallel_cuda_manual_seed(seed)
        return [make_layer(**SWIGLU).state_dict() for _ in range(2)]

    (first, second), again, (other, _) = build(1), build(1), build(2)
    torch.testing.assert_close(again, [first, second], rtol=0, atol=0)
    assert not any(torch.equal(first[key], unlike[key]) for key in first for unlike in (second, other))


def test_copies_saves_and_other_shapes(tmp_path):
    layer = make_layer(**BIASED, moe_aux_loss_coeff=0.1, moe_shared_expert_intermediate_size=8)
    layer(X)[0].sum().backward()
    layer.router.end_step()
    assert layer.router.expert_bias.any() and all(p.grad.any() for p in layer.parameters())
    expected, bias = layer(X)
    torch.save(layer.state_dict(), tmp_path / "layer.pt")
    loaded = MoELayer(layer.config)
    loaded.load_state_dict(torch.load(tmp_path / "layer.pt"))
    assert bias is None and all(torch.equal(twin(X)[0], expected) for twin in (loaded, copy.deepcopy(layer)))
    torch.testing.assert_close(layer(X.flatten(0, 1))[0], expected.flatten(0, 1))
    torch.testing.assert_close(layer(X.transpose(0, 1))[0], expected.transpose(0, 1))
    assert layer(X[:0])[0].shape == (0, 3, 32)
    with torch.inference_mode():
        torch.testing.assert_close(layer.eval()(X)[0], expected)
    torch.testing.assert_close(layer.double()(X.double())[0], expected.double(), atol=1e-5, rtol=1e-5)


def test_autocast_keeps_fp32_weights_and_gradients():
    layer = make_layer(moe_router_topk=4, moe_shared_expert_intermediate_size=8)
    with torch.autocast("cpu", torch.bfloat16):
        output, _ = layer(X)
    output.sum().backward()
    torch.testing.assert_close(output.float(), layer(X)[0], atol=0.03, rtol=0.03)
    assert all(p.grad.dtype == torch.float32 for p in layer.parameters())


@pytest.mark.more
def test_the_example_learns(capsys):
    with torch.random.fork_rng():
        runpy.run_path(ROOT / "examples" / "moe_layer.py", run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < 0.2 * losses[0]
