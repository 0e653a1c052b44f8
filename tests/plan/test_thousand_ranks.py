"""One rank of the 1,024-rank DeepSeek-V3 launch, on fake tensors and a fake process group."""

import os
from math import prod

import pytest
import torch
import torch.distributed as dist
from measuring import Wire, build, by_members, on_both_threads, random_data, start
from real_launches import launch_named, without
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from megatron._tools import plan as tool
from megatron.core import parallel_state
from megatron.core._base import hardware
from megatron.core._parallel import comm
from megatron.core.pipeline_parallel._links import _introduced
from support.ranks import launch

META = torch.device("meta")
TOKENS = 4096 // 2
# A token opens 4 of 8 groups, then takes 8 of their 128 experts. A rank holds 4 experts of one group.
VISITS = round(TOKENS * 4 / 8 * (1 - prod((124 - taken) / (128 - taken) for taken in range(8))))
CHOICES = TOKENS * 8 // 64


def _read_back(tensor):
    """Fake tensors have no values, so this supplies those that a step reads: balanced routing, and a norm."""
    if tensor.shape == (2, 2, 64):
        return [[[VISITS] * 64, [CHOICES] * 64]] * 2
    assert tensor.ndim == 1 and len(tensor) < 4
    return [1.0, 0.0, 0.0][: len(tensor)]


def _step(argv, rank):
    dist.destroy_process_group()
    os.environ.update(RANK=str(rank), WORLD_SIZE="1024")
    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=rank, world_size=1024)
    args = start(argv)
    plan = tool.read([*argv, "--world-size", "1024", "--ranks-per-node", "1024"])  # As the fake ranks are.
    _introduced.add(parallel_state.get_pipeline_model_parallel_group())
    hardware.accelerator, comm.device = lambda: META, lambda group: META
    comm.all_gather_objects = lambda value, group: [value] * comm.size(group)  # The fake ranks agree.
    torch.nn.Module.to = lambda module, *_: module  # Nothing has to move, and fake parameters cannot.
    FakeTensor.tolist, FakeTensor.data_ptr = _read_back, lambda tensor: id(tensor)
    with FakeTensorMode(allow_non_fake_inputs=True):
        trainer = build(args)
        with on_both_threads(Wire()) as wire:
            step = trainer.train_step(random_data(args, len(trainer.model), META))
    weights = [weight for chunk in trainer.model for weight in chunk.parameters()]
    assert step.applied and all(isinstance(weight, FakeTensor) for weight in weights)
    stage = rank // 128
    gradients = sum(bucket.grads.nbytes for chunk in trainer.model for bucket in chunk.buckets)
    assert gradients == plan.states[stage].gradients
    return +wire.sent, by_members(plan.sent(stage))


@pytest.mark.parametrize(
    ("rank", "batch"),
    [
        pytest.param(896, 64, id="last stage, one micro-batch"),
        pytest.param(0, 128, id="first stage, two micro-batches", marks=pytest.mark.slow),
        pytest.param(389, 8192, id="the whole step", marks=pytest.mark.slow),
    ],
)
def test_its_bytes_on_the_wire_equal_the_plans(rank, batch):
    argv = launch_named("deepseek-v3-fp8")["argv"]
    argv = without(
        argv, "--fp8-format", "--load", "--save", "--tensorboard-dir", "--wandb-project", "--wandb-exp-name"
    )
    argv += f"--tokenizer-type NullTokenizer --vocab-size 129280 --global-batch-size {batch}".split()
    [(measured, planned)] = launch(1, _step, argv, rank, timeout=3600)
    assert {len(members) for members in planned} >= {2, 8, 64}
    assert measured == pytest.approx(planned, abs=0.5)
