"""The defaults across nodes on rehearsed cards: two hops through Triton's route, with paired passes."""

import os
from collections import Counter

import pytest
import torch.distributed as dist
from rehearsed_runs import TORCH_KERNELS

from support import rehearsal
from support.trainer import MOCK, MOE, TINY, pretrain

RUN = f"""{TINY} {MOCK} {MOE} {TORCH_KERNELS} --bf16 --num-layers 1 --micro-batch-size 1 --global-batch-size 8
    --train-iters 2 --log-interval 2 --hidden-dropout 0 --attention-dropout 0 --init-method-std 0.15
    --moe-router-force-load-balancing"""
ON_CARDS = "--expert-model-parallel-size 4 --moe-kernel grouped_mm --router-kernel triton"


def on_two_nodes():
    os.environ["GROUP_RANK"] = str(dist.get_rank() // 2)


@pytest.mark.more
def test_two_hops_give_the_references_step_and_wait_once_for_each_layer():
    run, reference = rehearsal.pretrain(RUN, ON_CARDS, ranks=4, prepare=on_two_nodes), pretrain(RUN)
    assert "a token crosses to each at most once" in run.output and "behind another" in run.output
    layer_passes = 4 * 2 * 2  # Ranks, steps and micro-batches.
    assert run.launches["_place_visits"] >= 2 * layer_passes
    for steps in run.waits:
        assert Counter(wait.file for wait in steps[-1]) == {"token_dispatcher.py": 2, "optimizer.py": 1}
    for name in "lm loss", "grad norm":
        assert run.column(name) == pytest.approx(reference.column(name), rel=0.01)
