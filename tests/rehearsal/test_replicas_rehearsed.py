"""Replicas on rehearsed cards: bf16, Triton's kernels, NCCL's order, and one more host read a step."""

import pytest
from rehearsed_runs import MODEL, SPLIT_OPTIMIZER

from support import own_routers, rehearsal
from support.trainer import MOCK


@pytest.mark.more
def test_replicas_train_like_the_plain_path_with_one_more_read_a_step():
    plain = f"""{MODEL} {MOCK} {SPLIT_OPTIMIZER} {own_routers.flag("Lopsided")} --bf16 --log-interval 1
        --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall --train-iters 2 --num-layers 1"""
    copied = f"{plain} --moe-num-replica-experts 1 --moe-replica-price 0"
    without, found = rehearsal.pretrain_each([[plain], [copied]], ranks=2)
    assert found.column("rank imbalance")[1] == 2 and found.column("rank imbalance with replicas")[1] < 1.3
    for name in ("lm loss", "grad norm"):
        assert found.column(name) == pytest.approx(without.column(name), rel=0.01)
    assert found.launches.total() > without.launches.total()
    for rank in range(2):
        assert len(found.waits[rank][1]) == len(without.waits[rank][1]) + 1
