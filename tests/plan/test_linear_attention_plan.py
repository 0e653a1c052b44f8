"""The plan of a model with Gated DeltaNet against the real trainer, as in `test_accuracy.py`."""

import pytest
from measuring import by_members, measure, start

from megatron._tools import plan as tool
from support.ranks import launch
from support.trainer import words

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


def _compare(cases):
    found = []
    for flags in cases:
        args = start(words(BASE, flags))
        plan = tool.read(words(BASE, flags, f"--world-size {args.world_size} --device cpu"))
        found.append((measure(args), plan.stage(0), by_members(plan.sent(0))))
    return found


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.more)])
def test_the_plan_is_what_the_trainer_allocates_and_sends(ranks):
    results = list(zip(CASES[ranks], launch(ranks, _compare, CASES[ranks])[0], strict=True))
    for flags, (measured, planned, _) in results:
        print(f"\n{planned.peak / measured.peak - 1:+.1%} of {measured.peak:,}: {flags}", end="")
    for flags, (measured, planned, sent) in results:
        assert planned.state == (measured.weights, measured.gradients, measured.optimizer), flags
        assert sent == pytest.approx(measured.sent, rel=1e-4), flags
        assert planned.peak == pytest.approx(measured.peak, rel=0.1), flags
