"""The plan of one copy per node against the real trainer, as in `test_accuracy.py`."""

import os

import pytest
import torch.distributed as dist
from measuring import measure_and_plan

from support.ranks import launch

FLAGS = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 256 --max-position-embeddings 256
    --micro-batch-size 2 --lr 1e-3 --train-iters 2 --tokenizer-type NullTokenizer --vocab-size 100
    --hidden-dropout 0 --attention-dropout 0 --num-experts 16 --moe-router-topk 3 --moe-ffn-hidden-size 64
    --moe-router-force-load-balancing --expert-model-parallel-size 4 --moe-token-dispatcher-type alltoall
"""


def _compare():
    os.environ["GROUP_RANK"] = str(dist.get_rank() // 2)
    return measure_and_plan(FLAGS, of_the_plan="--ranks-per-node 2")


@pytest.mark.more
def test_the_plan_is_what_the_trainer_allocates_and_sends_on_each_hop():
    measured, planned, sent = launch(4, _compare)[0]
    print(f"\npeak {planned.peak / measured.peak - 1:+.1%}", {k: sent[k] / measured.sent[k] for k in sent})
    assert sent.keys() == {(0, 1), (0, 2), (0, 1, 2, 3)}
    assert sent == pytest.approx(measured.sent, rel=0.03)
    assert planned.peak == pytest.approx(measured.peak, rel=0.1)
