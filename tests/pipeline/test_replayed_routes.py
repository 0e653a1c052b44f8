"""Router replay on real ranks, called as RL trainers call it, against one process with fixed experts."""

import dataclasses

import pytest
import torch
from pipeline_runs import (
    LENGTH,
    ROWS,
    Case,
    assert_close,
    forward_step,
    make_chunks,
    make_config,
    one_process,
    run_schedule,
)

from megatron.core import parallel_state, tensor_parallel
from megatron.core._base.sharding import placed_tensors
from megatron.core._step import microbatches
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from megatron.core.utils import get_batch_on_this_cp_rank
from support.ranks import launch

FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["moe"]}
PAIRED = {"expert_model_parallel_size": 2, "overlap_moe_expert_parallel_comm": True}


def sampled_routes(layer):
    """[b, s, k], as a sampler would give them for the current micro-batch."""
    generator = torch.Generator().manual_seed(100 * microbatches.current().first_sample + layer)
    return torch.rand(ROWS, LENGTH, 4, generator=generator).argsort()[..., :2]


class Fixed(TopKRouter):
    def choose(self, logits):
        experts = sampled_routes(self.layer_number).transpose(0, 1).flatten(0, 1)
        return experts, logits.gather(1, experts).softmax(1)


def replaying_step(case, batches, model):
    replays = [module.router_replay for module in model.modules() if isinstance(module, TopKRouter)]
    for replay in replays:
        shard = get_batch_on_this_cp_rank({"tokens": sampled_routes(replay.layer_number)})["tokens"]
        own = tensor_parallel.scatter_to_sequence_parallel_region(shard.transpose(0, 1).contiguous())
        replay.set_target_indices(own.flatten(0, 1))
        replay.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
    result = forward_step(case, batches, model)
    for replay in replays:
        replay.set_router_replay_action(RouterReplayAction.REPLAY_BACKWARD)
    return result


def check(case):
    plain = {"moe_aux_loss_coeff": 0}
    grads, _, _ = one_process(
        dataclasses.replace(case, model=plain | {"moe_router_class": f"{__name__}:Fixed"})
    )
    ep = case.placement.get("expert_model_parallel_size", 1)
    sizes = {"context_parallel_size": case.cp, "expert_tensor_parallel_size": 1}
    parallel_state.initialize_model_parallel(
        case.tp, case.pp, case.vpp, expert_model_parallel_size=ep, **sizes
    )
    config = make_config(
        case,
        tensor_model_parallel_size=case.tp,
        pipeline_model_parallel_size=case.pp,
        virtual_pipeline_model_parallel_size=case.vpp,
        finalize_model_grads_func=finalize_model_grads,
        moe_enable_routing_replay=True,
        **plain | sizes | case.placement,
    )
    models = make_chunks(case, config)
    chunks = [DistributedDataParallel(config, DistributedDataParallelConfig(), model) for model in models]
    run_schedule(case, chunks, replaying_step)
    whole = [placed for model in models for placed in placed_tensors(model) if "router" in placed.key]
    assert len(whole) == len(RouterReplay.global_router_replay_instances) == 4 // case.pp
    for placed in whole:
        assert_close(placed.tensor.main_grad, grads[placed.key])
    assert not any(replay.replay_backward_list for replay in RouterReplay.global_router_replay_instances)
    RouterReplay.clear_global_router_replay_instances()
    parallel_state.destroy_model_parallel()


def check_all(cases):
    for case in cases:
        check(case)


@pytest.mark.more
def test_every_layout_replays_the_same_routes():
    cases = [
        Case(8, pp=2, vpp=2, placement=FULL | PAIRED),
        Case(tp=2, cp=2, placement=SELECTIVE | PAIRED | {"sequence_parallel": True}),
        Case(tp=2, pp=2, placement=FULL | {"pipeline_schedule": "zero-bubble"}),
    ]
    launch(4, check_all, cases)
