"""The plan of each `--cp-comm-type` against the real trainer: exact traffic, and the peak within 10%."""

import pytest
from measuring import measure_and_plan_each

from support.ranks import launch

BASE = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --kv-channels 32 --seq-length 512
    --max-position-embeddings 512 --micro-batch-size 1 --lr 1e-3 --train-iters 2
    --tokenizer-type NullTokenizer --vocab-size 100 --hidden-dropout 0 --attention-dropout 0
    --context-parallel-size 2
"""
GROUPED = "--position-embedding-type rope --group-query-attention --num-query-groups 2"
CASES = [
    f"--cp-comm-type p2p {GROUPED}",
    "--cp-comm-type p2p --bf16",
    f"--cp-comm-type a2a {GROUPED}",
    f"--cp-comm-type all_gather {GROUPED}",
    "--cp-comm-type a2a p2p --recompute-activations",
]


@pytest.mark.more
def test_the_plan_is_what_each_kind_allocates_and_sends():
    found = launch(2, measure_and_plan_each, BASE, CASES)[0]
    for flags, (measured, planned, sent) in zip(CASES, found, strict=True):
        assert sent == pytest.approx(measured.sent, rel=1e-4), flags
        assert planned.peak == pytest.approx(measured.peak, rel=0.1), flags
