"""The default process groups: real ranks against Megatron's, and a single process."""

import json

import pytest
import torch
import torch.distributed as dist

from megatron.core import parallel_state as mpu
from megatron.core._base.errors import ConfigError, UserError
from megatron.core.process_groups_config import ProcessGroupCollection
from support.ranks import launch
from support.reference import REFERENCE

REFERENCE_NAMES = {
    "mp": "tp_pp",
    "embd": "embedding",
    "pos_embd": "position_embedding",
    "expt_tp": "etp",
    "expt_dp": "edp",
    "tp_ep": "etp_ep",
    "tp_ep_pp": "etp_ep_pp",
}
GETTERS = {
    "tensor_model": "tp",
    "pipeline_model": "pp",
    "context": "cp",
    "data": "dp",
    "tensor_and_context": "tp_cp",
    "expert_model": "ep",
    "expert_tensor": "etp",
    "expert_data": "edp",
    "expert_tensor_and_model": "etp_ep",
}


@pytest.fixture(autouse=True)
def _no_default_groups():
    mpu.destroy_model_parallel()
    yield
    mpu.destroy_model_parallel()


def _initialize(case):
    mpu.initialize_model_parallel(
        case["tp"],
        case["pp"],
        context_parallel_size=case["cp"],
        expert_model_parallel_size=case["ep"],
        expert_tensor_parallel_size=case["etp"],
        order=case["order"],
    )


def _compare_with_reference(cases):
    rank = dist.get_rank()
    for case in cases:
        _initialize(case)
        mine = {name: next((g for g in groups if rank in g), None) for name, groups in case["groups"].items()}
        mine |= {"ep_in_node": None, "ep_across_nodes": None}  # These ranks are on one node.
        same_cp_rank = [ranks[mine["cp"].index(rank)] for ranks in case["groups"]["cp"]]
        mine["tp_dp"] = [other for other in mine["tp_dp_cp"] if other in same_cp_rank]
        for field, group in vars(ProcessGroupCollection.use_mpu_process_groups()).items():
            assert (group and dist.get_process_group_ranks(group)) == mine[REFERENCE_NAMES.get(field, field)]
        for kind, name in GETTERS.items():
            total = torch.tensor(2**rank)
            dist.all_reduce(total, group=getattr(mpu, f"get_{kind}_parallel_group")())
            assert total == sum(2**member for member in mine[name])
            assert getattr(mpu, f"get_{kind}_parallel_world_size")() == len(mine[name])
            assert getattr(mpu, f"get_{kind}_parallel_rank")() == mine[name].index(rank)
        assert mpu.get_data_parallel_world_size(with_context_parallel=True) == len(mine["dp_cp"])
        assert mpu.get_data_parallel_src_rank(with_context_parallel=True) == mine["dp_cp"][0]
        assert mpu.get_tensor_model_parallel_src_rank() == mine["tp"][0]
        stages, stage = mine["pp"], mine["pp"].index(rank)
        assert mpu.get_pipeline_model_parallel_first_rank() == stages[0]
        assert mpu.get_pipeline_model_parallel_last_rank() == stages[-1]
        assert mpu.get_pipeline_model_parallel_next_rank() == (stages * 2)[stage + 1]
        assert mpu.get_pipeline_model_parallel_prev_rank() == stages[stage - 1]
        assert mpu.is_pipeline_first_stage() == (rank == stages[0])
        assert mpu.is_pipeline_last_stage() == (rank == stages[-1])
        mpu.destroy_model_parallel()


@pytest.mark.parametrize("world", [1, 2, 4])
def test_real_groups_equal_megatrons(world):
    cases = json.loads((REFERENCE / "schedules/rank_groups.json").read_text())
    cases = [case for case in cases if case["valid"] and case["world"] == world]
    assert cases
    launch(world, _compare_with_reference, cases)


def _interleaved():
    mpu.initialize_model_parallel(1, 2, 3)
    groups = mpu.default_groups()
    assert groups.mp is groups.embd and groups.tp is groups.dp is groups.expt_dp
    assert groups.pp is not groups.mp  # Sends between stages must not queue behind other collectives.
    assert mpu.create_group([0, 1]).size() == 2
    assert mpu.get_virtual_pipeline_model_parallel_world_size() == 3
    ends = [(mpu.is_pipeline_first_stage(False, c), mpu.is_pipeline_last_stage(False, c)) for c in range(3)]
    mpu.set_virtual_pipeline_model_parallel_rank(2)
    assert (mpu.is_pipeline_first_stage(False), mpu.is_pipeline_last_stage(False)) == ends[2]
    return ends


def test_virtual_stages_and_shared_communicators():
    first, last, middle = (True, False), (False, True), (False, False)
    assert launch(2, _interleaved) == [[first, middle, middle], [middle, middle, last]]


def test_before_initialization_a_process_is_alone():
    assert not mpu.is_initialized()
    assert mpu.default_groups() == ProcessGroupCollection.use_mpu_process_groups() == ProcessGroupCollection()
    for kind in GETTERS:
        assert getattr(mpu, f"get_{kind}_parallel_world_size")() == 1
        assert getattr(mpu, f"get_{kind}_parallel_rank")() == 0
        with pytest.raises(UserError, match="initialize_model_parallel"):
            getattr(mpu, f"get_{kind}_parallel_group")()


def test_a_single_process_needs_no_process_group():
    mpu.initialize_model_parallel(use_sharp=False, create_gloo_process_groups=True, get_embedding_ranks=None)
    assert mpu.model_parallel_is_initialized() and not dist.is_initialized()
    assert mpu.get_data_parallel_group() is None and mpu.get_pipeline_model_parallel_last_rank() == 0
    assert mpu.is_pipeline_first_stage() and mpu.is_pipeline_last_stage()
    with pytest.raises(UserError, match="destroy_model_parallel"):
        mpu.initialize_model_parallel()


def test_bad_arguments_are_reported_together():
    with pytest.raises(ConfigError) as error:
        mpu.initialize_model_parallel(2, 1, 2, hybrid_context_parallel=True)
    assert len(error.value.problems) == 3 and not mpu.is_initialized()
    with pytest.raises(UserError, match="no process group hcp"):
        ProcessGroupCollection.use_mpu_process_groups(["tp", "hcp"])


def test_a_size_or_rank_can_be_set_only_to_what_it_is():
    mpu.set_tensor_model_parallel_world_size(1)
    mpu.set_pipeline_model_parallel_rank(rank=None)
    with pytest.raises(UserError, match="EP size is 1, and cannot be set to 2"):
        mpu.set_expert_model_parallel_world_size(world_size=2)
