"""The plan of a run with sharded weights, against what the trainer allocates and sends."""

import pytest
from test_accuracy import DEEPSEEK, EP, FULL, LLAMA, MOE, NO_DROPOUT, PP, compare

from support.ranks import launch

WIDE = "--use-megatron-fsdp --hidden-size 128 --seq-length 16 --global-batch-size 8"
CASES = {
    2: {
        "tied, bf16, runs recomputed": f"{WIDE} {NO_DROPOUT} {MOE} --bf16 {FULL} 4",
        "MTP, experts whole": f"{WIDE} {DEEPSEEK} {EP} 2",
        "only gradients": f"{WIDE} {LLAMA} --data-parallel-sharding-strategy optim_grads",
    },
    4: {"tied across stages": f"{WIDE} {NO_DROPOUT} {PP} 2"},
}


@pytest.mark.parametrize(
    "ranks", [pytest.param(2, marks=pytest.mark.more), pytest.param(4, marks=pytest.mark.slow)]
)
def test_the_plan_knows_what_a_sharded_run_keeps_and_sends(ranks):
    for found in launch(ranks, compare, CASES[ranks]):
        for name, (measured, planned, sent) in found.items():
            assert planned.state == (measured.weights, measured.gradients, measured.optimizer), name
            assert sent == pytest.approx(measured.sent, rel=1e-4), name
            assert planned.peak == pytest.approx(measured.peak, rel=0.1), name
