"""Sharded weights in a loop of one's own: what can be read when, and what a mistake gives."""

import copy
import math
import time
import warnings
import weakref

import pytest
import torch
from torch import nn

from megatron.core import dist_checkpointing, parallel_state
from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import ModuleSpec, TransformerConfig
from support.ranks import launch


class TorchLayer(nn.Module):
    """Autograd saves a view of its weight, and not the weight itself."""

    def __init__(self, config):
        super().__init__()
        self.linear = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden_states, **inputs):
        self.inner = self.linear(hidden_states).tanh()
        return hidden_states + self.inner, None


class KeepsAView(TorchLayer):
    def forward(self, hidden_states, **inputs):
        view = vars(self).setdefault("view", self.linear.weight.detach())
        return self.linear(hidden_states) + hidden_states @ view, None


class Overwrites(TorchLayer):
    def forward(self, hidden_states, **inputs):
        return self.linear(hidden_states).exp().add_(1), None


class Clamps(TorchLayer):
    def forward(self, hidden_states, **inputs):
        self.linear.weight.data.clamp_(-0.01, 0.01)
        return super().forward(hidden_states)


def _build(layer=None, seed=1, **fields):
    model_parallel_cuda_manual_seed(seed)
    config = TransformerConfig(
        num_layers=3, hidden_size=16, num_attention_heads=2, hidden_dropout=0, attention_dropout=0
    )
    with DistributedDataParallel.deferred_weights():
        net = GPTModel(config, ModuleSpec(layer) if layer else get_gpt_layer_local_spec(), 32, 8)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(**fields), net)
    return model, get_megatron_optimizer(OptimizerConfig(optimizer="sgd", lr=0.1), [model])


def _sharded(layer=None, seed=1):
    return _build(layer, seed, use_megatron_fsdp=True)


def _loss(model):
    ids = torch.randint(32, (2, 8), generator=torch.Generator().manual_seed(comm.rank(comm.world())))
    return model(ids, torch.arange(8).expand(2, 8), None, labels=ids).mean()


def _step(model, optimizer):
    model.zero_grad_buffer()
    for _ in range(2):
        (loss := _loss(model)).backward()
    finalize_model_grads([model])
    optimizer.step()
    return loss.item()


def _whole(model):
    with model.whole_weights():
        return model.state_dict()


def _any_layer_trains_as_without_sharding():
    for layer in (None, TorchLayer, Clamps):
        plain, sharded = _build(layer), _sharded(layer)
        for _ in range(2):
            assert _step(*sharded) == pytest.approx(_step(*plain), rel=1e-5)
        torch.testing.assert_close(_whole(sharded[0]), plain[0].state_dict())


def _are_freed(storages, seconds=30):
    """A thread of gloo's may hold a gathered buffer for a moment after the wait for it."""
    deadline = time.monotonic() + seconds
    while any(storage() is not None for storage in storages):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _a_layer_is_gathered_one_ahead_and_autograd_holds_none():
    model, _ = _sharded(TorchLayer)
    layers, held, storages = model.module.decoder.layers, [], []
    buckets = [vars(layer.linear.weight)["_own_run"].bucket for layer in layers]

    def look(*_):
        held.append([number for number, bucket in enumerate(buckets) if bucket.gathered is not None])
        storages.extend(weakref.ref(buckets[number].gathered.untyped_storage()) for number in held[-1])

    for layer in layers:
        layer.linear.register_forward_hook(look)
        layer.linear.weight.register_hook(look)
    loss = _loss(model)
    assert _are_freed(storages)
    loss.backward()
    assert held == [[0, 1], [1, 2], [2], [1, 2], [0, 1], [0]]


def _a_freed_weight_tells_its_shape_and_refuses_its_values():
    model, optimizer = _sharded()
    weight = model.module.decoder.layers[1].mlp.linear_fc1.weight
    assert (weight.shape, weight.dtype, len(weight)) == ((64, 16), torch.float32, 64)
    assert "(64, 16)" in repr(weight)
    reads = [
        weight.sum,
        weight.detach,
        weight.data_ptr,
        weight.tolist,
        lambda: weight.data,
        lambda: weight[0],
        lambda: torch.cat([weight]),
        lambda: weight.to(torch.float64),
        lambda: copy.deepcopy(weight),
        lambda: weight.main_grad.sum(),
    ]
    for read in reads:
        with pytest.raises(UserError, match=r"decoder\.layers\.1\.mlp\.linear_fc1\.weight is sharded"):
            read()
    with pytest.raises(UserError, match="whole_weights"):
        model.state_dict()
    with torch.inference_mode():
        evaluated = _loss(model).item()
    _loss(model).backward()
    finalize_model_grads([model])
    with pytest.raises(UserError, match="cannot step inside"), model.whole_weights():
        optimizer.step()
    assert _step(model, optimizer) == pytest.approx(evaluated)


def _mistakes_in_a_layer_are_loud():
    model, _ = _sharded(TorchLayer)
    _loss(model)
    with pytest.raises(UserError, match="other than through its output"):
        model.module.decoder.layers[2].inner.sum().backward()
    model, _ = _sharded(Overwrites)
    with pytest.raises(RuntimeError, match="inplace"):
        _loss(model).backward()
    model.zero_grad_buffer()
    assert not any(getattr(bucket, "users", 0) for bucket in model.buckets)
    keeps = _sharded(KeepsAView)
    assert [math.isnan(_step(*keeps)) for _ in range(2)] == [False, True]


def _state_dicts_load_whole_or_from_a_checkpoint(folder):
    (source, _), (by_file, _), (by_dict, _) = (_sharded(seed=seed) for seed in (1, 2, 3))
    dist_checkpointing.save(source.sharded_state_dict(), folder)
    by_file.load_state_dict(dist_checkpointing.load(by_file.sharded_state_dict(), folder))
    by_dict.load_state_dict(_whole(source))
    for model in (by_file, by_dict):
        torch.testing.assert_close(_whole(model), _build()[0].state_dict(), rtol=0, atol=0)


def _a_model_without_our_layers_stays_whole():
    net, config = nn.Linear(4, 4), _sharded()[0].config
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        DistributedDataParallel(config, DistributedDataParallelConfig(use_torch_fsdp2=True), net)
    is_ours = ["no TransformerBlock" in str(each.message) for each in caught]
    assert is_ours == ([True] if comm.rank(comm.world()) == 0 else [])
    assert net.weight.isfinite().all()


def _all(folder):
    parallel_state.initialize_model_parallel()
    _any_layer_trains_as_without_sharding()
    _a_layer_is_gathered_one_ahead_and_autograd_holds_none()
    _a_freed_weight_tells_its_shape_and_refuses_its_values()
    _mistakes_in_a_layer_are_loud()
    _state_dicts_load_whole_or_from_a_checkpoint(folder)
    _a_model_without_our_layers_stays_whole()


def test_sharded_weights_in_a_loop_of_ones_own(tmp_path):
    launch(2, _all, tmp_path / "checkpoint")


@pytest.mark.parametrize("field", ["use_megatron_fsdp", "use_distributed_optimizer"])
def test_a_torch_optimizer_does_not_pass_over_the_weights_in_silence(field):
    config = TransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=2)
    net = GPTModel(config, get_gpt_layer_local_spec(), 32, 8)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(**{field: True}), net)
    with pytest.raises(UserError, match=r"SGD cannot update embedding.*get_megatron_optimizer"):
        _step(model, torch.optim.SGD(model.parameters(), lr=0.1))
