"""Update rules that the library does not know, against their formulas on one unwrapped model."""

from functools import cache
from unittest import mock

import pytest
import torch
from optimizer_runs import (
    ADAM,
    Run,
    assert_weights,
    end_the_routers_step,
    make_model,
    plain_backward,
    train,
)
from torch import nn

from megatron.core import ModelParallelConfig, dist_checkpointing
from megatron.core._base.sharding import placed_tensors
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.distributed._buckets import BucketLayout, Entry, group_into_buckets
from megatron.core.optimizer import OptimizerConfig, _shards, get_megatron_optimizer
from megatron.core.optimizer._rule import MatrixRule, UpdateRule
from megatron.core.optimizer._rules import RULES
from support.ranks import launch


class Squashed(UpdateRule):
    """Elementwise. It does not cancel a factor on the gradient, so it shows whether that was clipped."""

    def state(self):
        return {"trace": "fp32"}

    def settings(self):
        return {"gain": 1000.0}

    def direction(self, trace):
        return trace.tanh()

    def update(self, batch, settings):
        for weight, gradient, trace in zip(
            batch.weights, batch.gradients(), batch.state["trace"], strict=True
        ):
            trace.mul_(0.5).add_(gradient, alpha=settings["gain"])
            weight -= settings["lr"] * (self.direction(trace) + settings["weight_decay"] * weight)


class Cubed(Squashed, MatrixRule):
    """Each element's update depends on its whole matrix."""

    fallback = "squashed"

    def takes(self, parameter):
        return parameter.tensor.ndim >= 2 and not parameter.key.endswith(("bias", "embeddings.weight"))

    def matrix_rows(self, sharding):
        return (sharding.shape[-2],)

    def direction(self, trace):
        return 0

    def directions(self, batch, settings):
        yield from batch.state["trace"]

    def transform(self, matrices):
        return matrices + matrices @ matrices.mT @ matrices

    def flops(self, rows, columns):
        return 4 * rows * rows * columns


own_rules = mock.patch.dict(RULES, squashed=Squashed, cubed=Cubed)


def config_of(rule, **settings):
    config = OptimizerConfig(**ADAM | settings)
    config.optimizer = rule  # The choices are those of the table as it is imported.
    return config


def build(rule, run):
    net = make_model(run)
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=run.sharded, bucket_size=1500)
    model = DistributedDataParallel(net.config, ddp_config, net)
    return model, get_megatron_optimizer(config_of(rule), [model])


@cache
def by_formula(rule, steps):
    net = make_model(Run())
    weights = {p.key: p.tensor for p in placed_tensors(net) if p.tensor.requires_grad}
    traces = dict.fromkeys(weights, 0)
    for step in range(steps):
        plain_backward(net, step)
        assert nn.utils.clip_grad_norm_(weights.values(), ADAM["clip_grad"]) > ADAM["clip_grad"]
        for key, weight in weights.items():
            traces[key] = trace = traces[key] / 2 + 1000 * weight.grad
            is_matrix = "norm" not in key and "bias" not in key
            is_cubed = rule == "cubed" and is_matrix and "embeddings" not in key
            move = trace + trace @ trace.mT @ trace if is_cubed else trace.tanh()
            weight.data -= ADAM["lr"] * (move + is_matrix * ADAM["weight_decay"] * weight.data)
        end_the_routers_step(net)
    return {p.key: p.tensor.detach()[: p.sharding.shape[0]] for p in placed_tensors(net)}


def take_a_step_in_each(rule, runs, expected, folder):
    """Each layout goes on from the checkpoint of the one before it. Runs are shorter than the matrices."""
    with own_rules, mock.patch.object(_shards, "GPU_RUN", 100):
        for step, run in enumerate(runs):
            model, optimizer = build(rule, run)

            def state(model=model, optimizer=optimizer):
                return {"model": model.sharded_state_dict(), "optimizer": optimizer.sharded_state_dict()}

            if step:
                loaded = dist_checkpointing.load(state(), folder)
                model.load_state_dict(loaded["model"])
                optimizer.load_state_dict(loaded["optimizer"])
            assert train(model, optimizer, step)[0]
            dist_checkpointing.save(state(), folder)
    assert_weights(model, expected, rule)
    return [group["rule"] for group in optimizer.param_groups]


@pytest.mark.parametrize(
    ("rule", "runs", "groups"),
    [
        ("squashed", [Run(sharded=True), Run(tp=2, etp=2), Run(ep=2, sharded=True)], ["squashed"] * 2),
        ("cubed", [Run(ep=2, sharded=True), Run(pp=2), Run(tp=2, etp=2)], ["cubed"] * 2 + ["squashed"] * 2),
    ],
)
def test_a_rule_follows_its_formula_through_layouts_and_checkpoints(rule, runs, groups, tmp_path):
    expected = by_formula(rule, len(runs))
    assert launch(2, take_a_step_in_each, rule, runs, expected, tmp_path) == [groups] * 2


@own_rules
def test_whole_matrices_of_16_bits_are_updated_through_their_masters():
    net = nn.Linear(1100, 1000, bias=False, dtype=torch.bfloat16)  # More than one run.
    start = net.weight.detach().float()
    model = DistributedDataParallel(ModelParallelConfig(), DistributedDataParallelConfig(), net)
    optimizer = get_megatron_optimizer(config_of("cubed", clip_grad=0, weight_decay=0), [model])
    trace = 1000 * net.weight.main_grad.normal_(std=1e-5).float()
    optimizer.step()
    master = optimizer.state_dict()["state"]["0.weight"]["fp32_param"].view(start.shape)
    torch.testing.assert_close(master, start - ADAM["lr"] * (trace + trace @ trace.T @ trace))
    assert torch.equal(net.weight, master.bfloat16())


@pytest.mark.parametrize(
    ("rule", "settings", "dtype", "total"),
    [
        ("adam", {}, torch.float32, 8),
        ("adam", {}, torch.float64, 16),
        ("adam", {"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "fp16"}, torch.bfloat16, 8),
        ("sgd", {"sgd_momentum": 0}, torch.float32, 0),
        ("cubed", {}, torch.float16, 8),
    ],
)
@own_rules
def test_the_stated_bytes_are_those_that_are_held(rule, settings, dtype, total):
    config, net = config_of(rule, **settings), nn.Linear(3, 5, bias=False, dtype=dtype)
    model = DistributedDataParallel(ModelParallelConfig(), DistributedDataParallelConfig(), net)
    [shard] = get_megatron_optimizer(config, [model]).shards
    held = {kind: moment._data.itemsize for kind, moment in shard.moments.items()}
    if shard.master is not shard.weight:
        held["fp32_param"] = shard.master.itemsize
    assert _shards.state_bytes(shard.group.rule, dtype) == held
    assert sum(held.values()) == total


def test_buckets_from_plain_sizes():
    entries = [Entry(5, is_tied=True), Entry(70), Entry(10, is_expert=True), Entry(30), Entry(99), Entry(1)]
    assert group_into_buckets(entries, 100) == [[5, 4], [2], [3, 1], [0]]
    layout = BucketLayout([30, 70], owners=2)
    assert (layout.starts, layout.size) == ([0, 64], 256)
    assert layout.owned_ranges(0) == [range(30), range(64)]
    assert layout.owned_ranges(1) == [range(0), range(64, 70)]
