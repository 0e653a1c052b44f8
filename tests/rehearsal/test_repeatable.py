"""An expert-parallel run has the same bits in whatever order the card makes its atomic additions."""

import pytest
import torch
from rehearsed_runs import rehearsed

pytest.importorskip("triton")
pytestmark = pytest.mark.more

# Two addends commute. Here a token has three or more, both from the ranks and from the experts of one rank.
WIDE = """--num-experts 12 --moe-router-topk 6 --expert-model-parallel-size 3 --global-batch-size 3
    --train-iters 2"""
# The second layer routes what the first has just computed again.
RECOMPUTED_TOGETHER = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 2"


def differences(folder, *flags, **options):
    """The figures and the checkpoint's tensors in which two runs differ."""
    first, second = (
        rehearsed(folder / str(seed), WIDE, *flags, ranks=3, atomics_seed=seed, **options) for seed in (1, 2)
    )
    assert first.run.launches["_up"] and len(first.figures["grad norm"]) == 2 and first.tensors
    figures = [name for name, steps in first.figures.items() if steps != second.figures[name]]
    return figures + [key for key, tensor in first.tensors.items() if not tensor.equal(second.tensors[key])]


@pytest.mark.parametrize("recomputation", ["", RECOMPUTED_TOGETHER], ids=["stored", "recomputed"])
@pytest.mark.parametrize("dispatcher", ["alltoall", "allgather"])
def test_two_runs_are_bitwise_equal(dispatcher, recomputation, text, tmp_path):
    assert not differences(tmp_path, text, "--moe-token-dispatcher-type", dispatcher, recomputation)


def combine_atomically(rows, plan):
    tokens, topk = plan.row.shape
    row_of_pair, spare = plan.row.flatten(), len(plan.pair) - 1
    addends = torch.cat([rows[:spare], rows.new_zeros(1, rows.shape[1])])[row_of_pair]
    token_of_pair = torch.arange(tokens, device=rows.device).repeat_interleave(topk)
    return rows.new_zeros(tokens, rows.shape[1]).index_add_(0, token_of_pair, addends)


def plant_in_the_dispatcher():
    from megatron.core._kernels._triton.dispatch import TritonRoute

    TritonRoute.combine = lambda route, rows: combine_atomically(rows, route._plan)


def plant_in_the_experts():
    from megatron.core._kernels._triton.experts import TritonExperts

    TritonExperts.combine = staticmethod(combine_atomically)


@pytest.mark.parametrize(
    ("dispatcher", "plant"), [("alltoall", plant_in_the_dispatcher), ("allgather", plant_in_the_experts)]
)
def test_a_combine_by_index_add_makes_them_differ(dispatcher, plant, text, tmp_path):
    assert "grad norm" in differences(
        tmp_path, text, "--moe-token-dispatcher-type", dispatcher, prepare=plant
    )
