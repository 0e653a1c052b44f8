"""The plan of a model with Gated DeltaNet against the real trainer, as in `test_accuracy.py`."""

import pytest
from measuring import measure_and_plan_each

from support.ranks import launch

BASE = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 256 --max-position-embeddings 256
    --micro-batch-size 2 --lr 1e-3 --train-iters 2 --tokenizer-type NullTokenizer --vocab-size 100
    --swiglu --normalization RMSNorm --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0
    --experimental-attention-variant gdn --linear-attention-freq [1,1] --linear-num-key-heads 2
    --linear-num-value-heads 4 --linear-key-head-dim 32 --linear-value-head-dim 48
"""
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
SELECTIVE = "--recompute-granularity selective --recompute-modules"
LARGE = "--linear-key-head-dim 128 --linear-value-head-dim 128"
CASES = {
    1: [
        "",
        f"--bf16 {LARGE}",
        f"{FULL} --linear-attention-freq 2 --reset-attention-mask",
        f"{FULL} --bf16 --linear-num-value-heads 2 --seq-length 200",
        f"{SELECTIVE} core_attn {LARGE}",
        f"{SELECTIVE} gdn_norm_out",
    ],
    2: [
        "--tensor-model-parallel-size 2 --sequence-parallel",
        "--context-parallel-size 2",
        f"--context-parallel-size 2 {SELECTIVE} core_attn gdn_norm_out --bf16",
    ],
}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.more)])
def test_the_plan_is_what_the_trainer_allocates_and_sends(ranks):
    found = launch(ranks, measure_and_plan_each, BASE, CASES[ranks])[0]
    results = list(zip(CASES[ranks], found, strict=True))
    for flags, (measured, planned, _) in results:
        print(f"\n{planned.peak / measured.peak - 1:+.1%} of {measured.peak:,}: {flags}", end="")
    for flags, (measured, planned, sent) in results:
        assert planned.state == (measured.weights, measured.gradients, measured.optimizer), flags
        assert sent == pytest.approx(measured.sent, rel=1e-4), flags
        assert planned.peak == pytest.approx(measured.peak, rel=0.1), flags
