"""One process and a user's own module, against torch's optimizers."""

import copy
import json
import math
import subprocess
import sys

import pytest
import torch
from torch import nn

from megatron.core import ModelParallelConfig, Timers, dist_checkpointing
from megatron.core._base.errors import ConfigError, UserError
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from support.reference import ROOT


class Net(nn.Module):
    """With the awkward cases: a child called `module`, and scalar, strided, frozen and unused weights."""

    def __init__(self, dtype=torch.float64, width=7):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.module = nn.Linear(5, width)
            self.output_layer = nn.Linear(width, 3, bias=False)
            self.gain = nn.Parameter(torch.tensor(0.7))
            self.strided = nn.Parameter(torch.randn(3, 3).T)
            self.frozen = nn.Parameter(torch.randn(3), requires_grad=False)
            self.unused = nn.Parameter(torch.randn(2, 2))
        self.to(dtype)

    def forward(self, step):
        x = torch.randn(4, 5, generator=torch.Generator().manual_seed(step)).to(self.gain.dtype)
        y = self.output_layer(self.module(x).tanh()) @ self.strided * self.gain + self.frozen
        return y.double().square().mean()


def wrap(net, **settings):
    return DistributedDataParallel(ModelParallelConfig(), DistributedDataParallelConfig(**settings), net)


def build(net, **settings):
    model = wrap(net, check_for_nan_in_grad=True)
    return model, get_megatron_optimizer(OptimizerConfig(**{"lr": 0.01} | settings), [model])


def train(model, optimizer, step, factor=1.0, **keywords):
    optimizer.zero_grad()
    optimizer.scale_loss(model(step) * factor).backward()
    finalize_model_grads([model])
    return optimizer.step(**keywords)


def torch_optimizer(net, kind="adam", momentum=0.9):
    groups = [
        {
            "params": [net.module.weight, net.output_layer.weight, net.strided, net.unused],
            "weight_decay": 0.01,
        },
        {"params": [net.module.bias, net.gain], "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, 0.01) if kind == "adam" else torch.optim.SGD(groups, 0.01, momentum)


def torch_step(net, optimizer, clip):
    net.unused.grad = torch.zeros_like(net.unused)
    norm = nn.utils.clip_grad_norm_(net.parameters(), clip or math.inf)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize(("kind", "momentum"), [("adam", 0.9), ("sgd", 0.9), ("sgd", 0)])
@pytest.mark.parametrize(("clip", "loss_scale"), [(0, None), (0.05, None), (0.05, 48.0), (100, 48.0)])
def test_updates_equal_torchs(dtype, tolerance, kind, momentum, clip, loss_scale):
    net, twin = Net(dtype), Net(dtype)
    settings = {"optimizer": kind, "sgd_momentum": momentum, "clip_grad": clip, "loss_scale": loss_scale}
    model, optimizer = build(net, log_num_zeros_in_grad=True, **settings)
    oracle = torch_optimizer(twin, kind, momentum)
    for step in range(4):
        twin(step).backward()
        norm = pytest.approx(torch_step(twin, oracle, clip), rel=tolerance)
        assert train(model, optimizer, step) == (True, norm, net.unused.numel())
    torch.testing.assert_close(net.state_dict(), twin.state_dict(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weights_follow_fp32_masters(dtype):
    net = Net(dtype, width=300_000)  # Several runs of one tensor.
    _, optimizer = build(net, clip_grad=0)
    masters = copy.deepcopy(net).float()
    oracle = torch_optimizer(masters)
    generator = torch.Generator().manual_seed(0)
    for _ in range(2):
        for ours, theirs in zip(net.parameters(), masters.parameters(), strict=True):
            if ours.requires_grad:
                theirs.grad = ours.main_grad.normal_(generator=generator).float()
        assert optimizer.step()[0]
        oracle.step()
    state = optimizer.state_dict()["state"]
    for name, expected in masters.named_parameters():
        if expected.requires_grad:
            master = state[f"0.{name}"]["fp32_param"].view(expected.shape)
            torch.testing.assert_close(master, expected, rtol=1e-6, atol=1e-7)
            assert torch.equal(net.get_parameter(name), master.to(dtype))
    net.module.weight.detach().fill_(2)
    optimizer.reload_model_params()
    assert (state["0.module.weight"]["fp32_param"] == 2).all()


@pytest.mark.parametrize(("stored", "tolerance"), [(torch.bfloat16, 2e-2), ("fp16", 2e-3)])
@pytest.mark.parametrize("factor", [1.0, 1e-6])
def test_half_moments_train_and_resume_exactly(stored, tolerance, factor, tmp_path):
    """The squares of the smaller gradients are far below fp16's range."""
    moments = {"exp_avg_dtype": stored, "exp_avg_sq_dtype": stored}
    nets = [Net(torch.float32) for _ in range(3)]
    exact, half, resumed = (
        build(net, adam_eps=1e-20, **extra) for net, extra in zip(nets, [{}, moments, moments], strict=True)
    )
    for step in range(6):
        train(*exact, step, factor)
        train(*half, step, factor)
    moved = (nets[0].module.weight - Net(torch.float32).module.weight).abs().max()
    assert 0 < (nets[1].module.weight - nets[0].module.weight).abs().max() < tolerance * moved

    dist_checkpointing.save({"optimizer": half[1].sharded_state_dict()}, tmp_path)
    state = dist_checkpointing.load({"optimizer": resumed[1].sharded_state_dict(is_loading=True)}, tmp_path)
    resumed[1].load_state_dict(state["optimizer"])
    resumed[0].load_state_dict(half[0].state_dict())
    assert train(*half, 6, factor) == train(*resumed, 6, factor)
    torch.testing.assert_close(nets[2].state_dict(), nets[1].state_dict(), rtol=0, atol=0)


def test_norm_of_a_large_fp32_gradient_is_accurate():
    net = nn.ParameterList([torch.zeros(5_000_011)])
    _, optimizer = build(net, optimizer="sgd", sgd_momentum=0)
    value = net[0].main_grad.fill_(0.1)[0].item()
    assert optimizer.get_grad_norm() == pytest.approx(value * math.sqrt(5_000_011), rel=2e-6)


def test_dynamic_loss_scale():
    net = Net(torch.float16)
    scaling = {"initial_loss_scale": 8.0, "min_loss_scale": 2.0, "loss_scale_window": 2, "hysteresis": 2}
    model, optimizer = build(net, fp16=True, **scaling)
    story = [(0, 8), (1, 8), (0, 4), (0, 2), (0, 2), (1, 2), (1, 4), (0, 4), (1, 4), (1, 8)]
    for step, (is_finite, scale) in enumerate(story):
        before = net.module.weight.clone()
        taken, norm, _ = train(model, optimizer, step, 1.0 if is_finite else 1e9)
        assert taken == is_finite == math.isfinite(norm) != torch.equal(net.module.weight, before)
        assert optimizer.get_loss_scale().item() == scale
        state = optimizer.state_dict()
        state["grad_scaler"] = json.loads(json.dumps(state["grad_scaler"]))
        optimizer = get_megatron_optimizer(optimizer.config, [model])
        optimizer.load_state_dict(state)
    assert state["step"] == sum(is_finite for is_finite, _ in story)


def test_a_spike_is_skipped_without_a_trace():
    (model, optimizer), twin = (build(Net(), fp16=True, initial_loss_scale=4.0, hysteresis=1) for _ in "ab")
    train(model, optimizer, 0)
    taken, norm, _ = train(model, optimizer, 1, 1e3, max_grad_norm=50.0)
    assert not taken and 50 < norm < math.inf
    assert train(model, optimizer, 2, max_grad_norm=50.0)[0]
    for step in (0, 2):
        train(*twin, step)
    torch.testing.assert_close(model.state_dict(), twin[0].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict(), twin[1].state_dict(), rtol=0, atol=0)


def test_scheduler_drives_the_decoupled_rate():
    net, start = Net(), Net()
    plain = {"optimizer": "sgd", "sgd_momentum": 0, "clip_grad": 0}
    _, optimizer = build(net, decoupled_lr=0.5, decoupled_min_lr=0.3, **plain)
    OptimizerParamScheduler(optimizer, 0, 0.1, 0.02, 0, 10, "linear", 0, 0, 10, "constant").step(5)
    for weight in (net.module.weight, net.output_layer.weight):
        weight.main_grad.fill_(1)
    optimizer.step()
    torch.testing.assert_close(net.module.weight, start.module.weight - 0.06)
    torch.testing.assert_close(net.output_layer.weight, start.output_layer.weight - 0.4)


@pytest.mark.parametrize("clearing", ["none", "zeros", "buffer", "after forward"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_torch_optimizers_see_each_steps_gradient(clearing, dtype):
    net, twin = Net(dtype), Net(dtype)
    model = wrap(net, grad_reduce_in_fp32=True)
    optimizer, oracle = torch_optimizer(net, "sgd"), torch_optimizer(twin, "sgd")
    for step in range(3):
        if clearing == "buffer":
            model.zero_grad_buffer()
        elif clearing != "after forward":
            optimizer.zero_grad(set_to_none=clearing == "none")
        loss = model(step)
        if clearing == "after forward":
            optimizer.zero_grad()
        loss.backward()
        finalize_model_grads([model])
        with torch.no_grad():
            model(step)
        optimizer.step()
        twin(step).backward()
        torch_step(twin, oracle, 0)
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


def test_megatrons_timers_run():
    timers = Timers(1, "minmax")
    model = wrap(Net(torch.bfloat16), use_distributed_optimizer=True)
    train(model, get_megatron_optimizer(OptimizerConfig(lr=0.1, timers=timers), [model]), 0)
    parts = ["copy-to-main-grad", "unscale-and-check-inf", "clip-main-grad", "count-zeros", "inner-step"]
    for part in *parts, "copy-main-to-model-params":
        assert timers(f"optimizer-{part}").elapsed() > 0, part
    assert timers("params-all-gather").elapsed() > 0


def test_bad_input_is_named():
    with pytest.raises(ConfigError) as raised:
        OptimizerConfig(
            optimizer="lion", exp_avg_dtype=torch.uint8, main_params_dtype=torch.float16, decoupled_min_lr=1
        )
    for words in ("--optimizer lion", "--exp-avg-dtype fp8", "--main-params-dtype fp16", "--decoupled-lr"):
        assert words in str(raised.value)
    with pytest.raises(UserError, match="DistributedDataParallel"):
        get_megatron_optimizer(OptimizerConfig(lr=1), [Net()])
    with pytest.raises(UserError, match="config_overrides"):
        get_megatron_optimizer(OptimizerConfig(lr=1), [wrap(Net())], {"bias": {}})
    with pytest.raises(UserError, match="no learning rate"):
        train(*build(Net(), lr=None), 0)
    with pytest.raises(UserError, match=r"exp_avg of .* for output_layer\.weight"):
        build(Net())[1].load_state_dict(build(Net(width=8))[1].state_dict())
    with pytest.warns(UserWarning, match="not split"):
        build(Net(), use_distributed_optimizer=True)
    model = wrap(nn.Linear(1, 1), overlap_grad_reduce=True)
    model(torch.ones(1)).backward()
    with pytest.raises(UserError, match="finalize_model_grads"):
        get_megatron_optimizer(OptimizerConfig(lr=1), [model]).get_grad_norm()
    with pytest.raises(UserError, match="no_sync"):
        model(torch.ones(1)).backward()


def test_a_step_does_not_import_the_compiler():
    script = """
import sys, torch
from megatron.core import DistributedDataParallel, ModelParallelConfig, distributed, optimizer
model = DistributedDataParallel(
    ModelParallelConfig(), distributed.DistributedDataParallelConfig(), torch.nn.Linear(2, 2)
)
assert optimizer.get_megatron_optimizer(optimizer.OptimizerConfig(lr=1), [model]).step()[0]
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=120)
