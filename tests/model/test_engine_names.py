"""Transformer Engine's spec shows its names, and whatever is done through them reaches the weights.

The oracle is the same model from the local spec.
"""

import copy
import io
import re

import pytest
import torch
from model_runs import MLA, MOE, ROPE, SWIGLU, TINY, call, make_batch, make_config, make_model
from torch import nn

from megatron.core._base.errors import UserError
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer.module import Float16Module

MIXED = TINY | MOE | {"moe_layer_freq": [0, 1], "moe_shared_expert_intermediate_size": 8}
both_names = pytest.mark.parametrize("grouped", [True, False], ids=["grouped", "sequential"])


def build(engine=True, grouped=True, seed=5, **fields):
    return make_model(
        make_config(**MIXED | fields, moe_grouped_gemm=grouped), seed=seed, engine=engine, **ROPE
    )


def stored(model):
    return {name: sharded.data for name, sharded in model.sharded_state_dict().items()}


def assert_same_weights(model, other):
    assert list(stored(model)) == list(stored(other))
    torch.testing.assert_close(stored(model), stored(other), rtol=0, atol=0)


def loss_of(model):
    return call(model, make_batch()).mean()


def experts_of(model):
    return model.decoder.layers[1].mlp.experts


def under(prefix, model):
    return {name.removeprefix(prefix) for name, _ in model.named_parameters() if name.startswith(prefix)}


def wrapped(model, **fields):
    return DistributedDataParallel(model.config, DistributedDataParallelConfig(**fields), model)


@both_names
def test_names_with_biases(grouped):
    model, kinds, projections = build(grouped=grouped), ("weight", "bias"), ("linear_fc1", "linear_fc2")
    attention = ["self_attention.linear_qkv.layer_norm_", "self_attention.linear_qkv."]
    attention += ["self_attention.linear_proj."]
    dense = [*attention, "mlp.linear_fc1.layer_norm_", "mlp.linear_fc1.", "mlp.linear_fc2."]
    assert under("decoder.layers.0.", model) == {start + kind for start in dense for kind in kinds}
    sparse = [*attention, "pre_mlp_layernorm.", *(f"mlp.shared_experts.{p}." for p in projections)]
    experts = {
        f"mlp.experts.{p}.{kind}{e}" if grouped else f"mlp.experts.local_experts.{e}.{p}.{kind}"
        for p in projections
        for kind in kinds
        for e in range(4)
    }
    others = {start + kind for start in sparse for kind in kinds} | {"mlp.router.weight"}
    assert under("decoder.layers.1.", model) - {"mlp.router.bias"} == experts | others

    parameters = dict(model.named_parameters(remove_duplicate=False))
    assert list(parameters) == list(model.state_dict())
    assert all(model.get_parameter(name) is parameter for name, parameter in parameters.items())
    assert [name for name, _ in nn.Sequential(model).named_parameters()] == [f"0.{n}" for n in parameters]
    assert sum(p.numel() for p in parameters.values()) == sum(p.numel() for p in build(False).parameters())


def test_names_of_latent_attention_and_further_tokens():
    model = build(**MLA, **SWIGLU, normalization="RMSNorm", mtp_num_layers=1)
    linears = ("q_down_proj", "q_up_proj", "kv_down_proj", "kv_up_proj", "proj")
    wanted = {f"linear_{name}.weight" for name in linears}
    wanted |= {"linear_q_up_proj.layer_norm_weight", "linear_kv_up_proj.layer_norm_weight"}
    for layer in "decoder.layers.1.", "mtp.layers.0.mtp_model_layer.":
        assert under(layer + "self_attention.", model) == wanted
        assert {"input_layernorm.weight", "mlp.experts.linear_fc2.weight3"} <= under(layer, model)


def test_names_of_linear_attention():
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 3}
    sizes = heads | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    model = build(**sizes, experimental_attention_variant="gdn", linear_attention_freq=2)
    names = under("decoder.layers.0.", model)
    assert "self_attention.in_proj.layer_norm_weight" in names and "input_layernorm.weight" not in names


def test_one_spec_for_all_layers():
    spec = get_gpt_layer_with_transformer_engine_spec(4, True)
    names = GPTModel(make_config(**TINY | MOE), spec, 64, 32).state_dict()
    assert "decoder.layers.0.mlp.experts.linear_fc1.weight0" in names


WRITERS = {
    "state_dict": lambda model, new: [model.state_dict()[name].copy_(new[name]) for name in new],
    "data": lambda model, new: [p.data.copy_(new[name]) for name, p in model.named_parameters()],
    "load": lambda model, new: model.load_state_dict(new),
    "assign": lambda model, new: model.load_state_dict(new, assign=True),
    "one by one": lambda model, new: [model.load_state_dict({n: new[n]}, strict=False) for n in new],
}


@both_names
@pytest.mark.parametrize("writer", WRITERS)
def test_writing_reaches_the_weights(grouped, writer):
    source, model, local = build(grouped=grouped, seed=1), build(grouped=grouped), build(False)
    for parameter in source.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    WRITERS[writer](model, source.state_dict())
    local.load_state_dict(source.state_dict())
    assert_same_weights(model, local)
    assert loss_of(model) == loss_of(local) != loss_of(build())


@both_names
def test_any_names_load(grouped):
    for source in build(False, seed=1), build(grouped=not grouped, seed=1):
        model = build(grouped=grouped)
        model.load_state_dict(source.state_dict())
        assert_same_weights(model, source)
    with pytest.raises(UserError, match="shape"):
        experts_of(model).load_state_dict({"linear_fc1.weight": torch.zeros(3, 16, 32)}, strict=False)


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def from_the_meta_device(model):
    state = copy.deepcopy(model.state_dict())
    model.decoder.to("meta").to_empty(device="cpu")
    model.load_state_dict(state)
    return model


CHANGES = {
    "plain": lambda model: model,
    "cast": lambda model: model.double(),
    "copied": copy.deepcopy,
    "pickled": through_a_file,
    "meta": from_the_meta_device,
    "half": lambda model: Float16Module(make_config(**TINY, bf16=True), model),
    "wrapped": wrapped,
    "half and wrapped": lambda model: wrapped(CHANGES["half"](model), grad_reduce_in_fp32=True),
}


@both_names
def test_megatrons_attributes_outlast_new_parameters(grouped):
    def attributes(model):
        return {name: (p.partition_dim, p.allreduce) for name, p in model.named_parameters()}

    assigned = build(grouped=grouped)
    assigned.load_state_dict(build(False).state_dict(), assign=True)
    for model in assigned, from_the_meta_device(build(grouped=grouped)):
        assert attributes(model) == attributes(build(grouped=grouped))


def train(model, penalty=0.0):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        for _ in range(2):
            (loss_of(model) + penalty * sum(p.square().sum() for p in model.parameters())).backward()
        if isinstance(model, DistributedDataParallel):
            finalize_model_grads([model])
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        optimizer.step()
    return model


@both_names
@pytest.mark.parametrize("change", CHANGES)
def test_a_torch_optimizer_trains_the_same_model(grouped, change):
    model, local = (train(CHANGES[change](build(engine, grouped))) for engine in (True, False))
    torch.testing.assert_close(stored(model), stored(local), rtol=0, atol=1e-6)
    name = "decoder.layers.1.mlp.experts.linear_fc1.weight"
    assert (stored(model)[name] - stored(build())[name]).abs().mean() > 0.005


@pytest.mark.parametrize("change", ["plain", "wrapped"])
def test_a_loss_may_read_the_parameters(change):
    model, local = (train(CHANGES[change](build(engine)), penalty=0.1) for engine in (True, False))
    torch.testing.assert_close(stored(model), stored(local))
    norms = [nn.utils.clip_grad_norm_(each.parameters(), 1.0) for each in (model, local)]
    torch.testing.assert_close(*norms)


def test_gradients_stay_in_one_stack():
    model, local = build(), build(False)
    loss_of(model).backward()
    loss_of(local).backward()
    rows = [getattr(experts_of(model).linear_fc1, f"weight{e}") for e in range(4)]
    assert torch.equal(torch.stack([row.grad for row in rows]), experts_of(local).linear_fc1.weight.grad)
    assert len({row.untyped_storage().data_ptr() for row in rows}) == 1
    assert len({row.grad.untyped_storage().data_ptr() for row in rows}) == 1

    chunk = wrapped(model, use_distributed_optimizer=True)
    chunk.zero_grad_buffer()
    loss_of(chunk).backward()
    assert torch.equal(torch.stack([row.main_grad for row in rows]), experts_of(local).linear_fc1.weight.grad)
    with pytest.raises(UserError, match="cannot update"):
        torch.optim.SGD(rows).step()


@pytest.mark.parametrize("change", ["plain", "wrapped", "megatron"])
def test_frozen_weights_stay(change):
    model, frozen = build(), re.compile(r"layer_norm_weight|experts\.linear_fc1")
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not frozen.search(name)
    if change == "megatron":
        chunk = wrapped(model, use_distributed_optimizer=True)
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01), [chunk])
        loss_of(chunk).backward()
        finalize_model_grads([chunk])
        optimizer.step()
    else:
        train(CHANGES[change](model))
    for name, before in build().state_dict().items():
        if "weight" in name:
            assert torch.equal(model.state_dict()[name], before) == bool(frozen.search(name)), name


def test_one_expert_freezes_alone_or_is_refused():
    model = build()
    first = experts_of(model).linear_fc1
    before = first.weight2.requires_grad_(False).clone(), first.weight3.detach().clone()
    train(model)
    assert torch.equal(first.weight2, before[0]) and not torch.equal(first.weight3, before[1])
    with pytest.raises(UserError, match="only some"):
        loss_of(wrapped(model))


def test_other_memory_is_used_or_refused():
    model, local = build(), build(False)
    row = experts_of(model).linear_fc2.weight1
    own, row.data = row.data, torch.ones_like(row)
    experts_of(local).linear_fc2.weight.data[1] = 1
    assert loss_of(model) == loss_of(local)
    with pytest.raises(UserError, match="other memory"):
        model.sharded_state_dict()
    row.data = own
    assert_same_weights(model, build())
    chunk = wrapped(model)
    row.data = torch.ones_like(row)
    with pytest.raises(UserError, match="other memory"):
        loss_of(chunk)


def test_replaced_modules_are_refused():
    model = build()
    model.decoder.layers[0].input_layernorm = nn.LayerNorm(32)
    with pytest.raises(UserError, match="was replaced"):
        loss_of(model)
    model = build()
    attention = model.decoder.layers[0].self_attention
    attention.linear_qkv = nn.Sequential(attention.linear_qkv)
    assert loss_of(model) == loss_of(build())
    attention.linear_qkv = build(False).decoder.layers[0].self_attention.linear_qkv
    with pytest.raises(UserError, match="was replaced"):
        loss_of(model)
    model = build(grouped=False)
    experts_of(model).local_experts[0].linear_fc1 = nn.Linear(32, 16)
    with pytest.raises(UserError, match="never called"):
        loss_of(model)


def test_marks_for_the_optimizer_count():
    def after_a_step(engine):
        model = build(engine)
        for parameter in experts_of(model).parameters():
            parameter.use_muon = False
        chunk = wrapped(model)
        optimizer = get_megatron_optimizer(OptimizerConfig(optimizer="muon", lr=0.01), [chunk])
        loss_of(chunk).backward()
        finalize_model_grads([chunk])
        optimizer.step()
        return model

    assert_same_weights(after_a_step(True), after_a_step(False))


@pytest.mark.more
@pytest.mark.parametrize("change", ["plain", "wrapped"])
def test_a_layer_compiles_to_one_graph(change, compiler):
    hidden, gradients = torch.randn(16, 2, 32), []
    for is_compiled in False, True:
        model = build()
        chunk, layer = CHANGES[change](model), model.decoder.layers[1]
        run = torch.compile(layer, fullgraph=True, backend=compiler) if is_compiled else layer
        run(hidden)[0].sum().backward()
        gradients.append([p.grad if chunk is model else p.main_grad for p in layer.parameters()])
    torch.testing.assert_close(*gradients)
