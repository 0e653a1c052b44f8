"""An MoE layer with replicas, on real ranks and in loops of a user's own, against one without."""

import copy

import pytest
import torch
import torch.distributed as dist

from megatron.core import parallel_state, tensor_parallel
from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core._step import replicas
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from support.ranks import launch

HIDDEN, EXPERTS = 16, 16


def build(slots, skew=0.7, wrapped=True, dtype=torch.float64, **fields):
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    fields = {"moe_replica_price": 0, "moe_token_dispatcher_type": "alltoall"} | fields
    config = TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=1,
        num_moe_experts=EXPERTS,
        moe_num_replica_experts=slots,
        params_dtype=dtype,
        init_method_std=0.25,
        **fields,
    )
    layer = MoELayer(config)
    with torch.no_grad():
        layer.router.weight.copy_(torch.eye(EXPERTS))
        layer.router.bias.copy_(-skew * torch.arange(1, EXPERTS + 1).log())
    return DistributedDataParallel(config, DistributedDataParallelConfig(), layer) if wrapped else layer


def tokens(seed, count=128, dtype=torch.float64):
    generator = torch.Generator().manual_seed(100 * seed + dist.get_rank())
    return torch.randn(count, 1, HIDDEN, generator=generator, dtype=dtype)


def served(model):
    """List, for each pass, the choices that arrive for this rank's own experts and for its slots."""
    layer, passes = getattr(model, "module", model), []

    def count(_, inputs):
        ids, local = inputs[1].experts, layer.num_local_experts
        own, spare = (ids >= 0) & (ids < local), (ids >= local) & (ids < local + layer.spare_slots)
        passes.append((int(own.sum()), int(spare.sum())))

    layer.experts.register_forward_pre_hook(count)
    return passes


def loss_of(model, seed, count=128):
    return model(tokens(seed, count, next(model.parameters()).dtype))[0].square().mean()


def gradients_of_a_step(model, seed, count=128):
    model.zero_grad_buffer()
    for microbatch in range(2):
        loss_of(model, 2 * seed + microbatch, count).backward()
    finalize_model_grads([model])
    return [parameter.main_grad.clone() for parameter in model.parameters()]


def on_eight_ranks():
    parallel_state.initialize_model_parallel(expert_model_parallel_size=8)
    plain, model = (build(slots, dtype=torch.float32, moe_replica_price=None) for slots in (0, 1))
    passes = served(model)
    gradients_of_a_step(model, 0, 512)
    found, expected = (gradients_of_a_step(either, 1, 512) for either in (model, plain))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-7)
    return [sum(counts) for counts in passes]


def test_the_busiest_of_eight_ranks_falls_from_over_twice_the_mean_to_near_it():
    by_pass = torch.tensor(launch(8, on_eight_ranks), dtype=torch.float64).T
    busiest = (by_pass.amax(1) / by_pass.mean(1)).tolist()
    assert (by_pass.mean(1) == 2 * 512).all()
    assert min(busiest[:2]) > 2 and max(busiest[2:]) <= 1.15, busiest


def uses_copies(passes):
    return bool(comm.all_reduce(torch.tensor(sum(spare for _, spare in passes)), comm.world()))


def with_torchs_optimizer(model, clears_before_backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(4):
        loss = loss_of(model, step)
        if clears_before_backward:
            model.zero_grad_buffer()
        loss.backward()
        if step < 2:
            finalize_model_grads([model])
        else:  # It does not end the step, so the plan stays while the weights change.
            model.finish_grad_sync()
        optimizer.step()
    return list(model.parameters())


def a_loop_may_clear_and_finish_in_its_own_way():
    for clears_before_backward in (False, True):
        plain, model = build(0), build(2, moe_token_dispatcher_type="allgather")
        passes = served(model)
        found, expected = (with_torchs_optimizer(m, clears_before_backward) for m in (model, plain))
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)
        assert uses_copies(passes[-1:])


def nothing_is_copied_outside_a_step():
    model, bare = build(2), build(2, wrapped=False)
    gradients_of_a_step(model, 0)
    expected = torch.autograd.grad(loss_of(plain := build(0, wrapped=False), 1), plain.parameters())
    groups = {id(group): group for group in vars(model.pg_collection).values() if group}
    for other in (bare, copy.deepcopy(model.module, groups)):
        found = torch.autograd.grad(loss_of(other, 1), other.parameters())
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    passes = served(model)
    with torch.no_grad():
        loss_of(model, 1)
    loss_of(model.eval(), 1)
    assert not uses_copies(passes)


def even_routing_changes_no_bit_and_sends_no_weight():
    plain, model = build(0, skew=0), build(2, skew=0, moe_replica_price=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(replicas.Replicas, "_copy")
        for step in range(3):
            found, expected = (gradients_of_a_step(either, step) for either in (model, plain))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def weights_and_gradients_travel_once_a_step():
    model, calls, start = build(2), [], comm.start_all_to_all
    gradients_of_a_step(model, 0)

    def counted(tensor, *arguments):
        calls.append(tensor.ndim)
        return start(tensor, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comm, "start_all_to_all", counted)
        gradients_of_a_step(model, 1)
    assert calls.count(3) == 2 * 2  # Two stacks of matrices, out and back.


def loaded_weights_and_frozen_ones_are_copied_too():
    outputs = []
    for model in (build(0, wrapped=False), build(2, wrapped=False)):
        model.experts.linear_fc1.requires_grad_(False)
        model = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
        loss_of(model, 0).backward()
        finalize_model_grads([model])
        loss_of(model, 1)
        model.load_state_dict({name: 2 * weight for name, weight in model.state_dict().items()})
        passes = served(model)
        (loss := loss_of(model, 1)).backward()
        finalize_model_grads([model])
        outputs.append((loss, model.module.experts.linear_fc2.weight.main_grad))
    torch.testing.assert_close(*outputs, rtol=1e-9, atol=1e-12)
    assert uses_copies(passes)


def a_skipped_step_leaves_nothing_behind():
    skipping, model = build(2), build(2)
    for either in (skipping, model):
        gradients_of_a_step(either, 0)
        either.close_step(taken=True)
    (loss_of(skipping, 5) * torch.inf).backward()
    finalize_model_grads([skipping])
    skipping.close_step(taken=False)
    assert skipping.replicas.last_loads() == model.replicas.last_loads()
    (loss_of(skipping, 6) * torch.inf).backward()  # This step is given up before its end.
    torch.testing.assert_close(
        gradients_of_a_step(skipping, 1), gradients_of_a_step(model, 1), rtol=0, atol=0
    )


def a_gradient_cannot_be_lost_in_silence():
    model = build(2)
    gradients_of_a_step(model, 0)
    results = []
    model.module.experts.register_forward_hook(lambda _, inputs, output: results.append(output))
    passes = served(model)
    loss_of(model, 1).backward(retain_graph=True)
    holds_copies = passes[0][1] > 0
    if holds_copies:
        with pytest.raises(UserError, match="never returned"):
            model.replicas.end_step()
    model.replicas.zero_grad()
    finalize_model_grads([model])
    if holds_copies:
        with pytest.raises(UserError, match="came after the finalize_model_grads"):
            results[0].sum().backward()
    assert uses_copies(passes)


def on_two_ranks():
    parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
    a_loop_may_clear_and_finish_in_its_own_way()
    nothing_is_copied_outside_a_step()
    even_routing_changes_no_bit_and_sends_no_weight()
    weights_and_gradients_travel_once_a_step()
    loaded_weights_and_frozen_ones_are_copied_too()
    a_skipped_step_leaves_nothing_behind()
    a_gradient_cannot_be_lost_in_silence()


def test_in_loops_of_your_own():
    launch(2, on_two_ranks)


def compiled_against_eager():
    parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
    plain, model = build(0), build(2)
    model.module.compile(backend="eager")
    for step in range(3):
        found, expected = (gradients_of_a_step(either, step) for either in (model, plain))
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)
    passes = served(model)
    loss_of(model, 0)
    assert uses_copies(passes)


@pytest.mark.slow
def test_a_compiled_layer_has_replicas_too():
    launch(2, compiled_against_eager)
