"""Paired and split passes on rehearsed cards: streams, the order of collectives, host reads and graphs."""

import pytest
from rehearsed_runs import SPLIT_OPTIMIZER
from test_cuda_graphs import GRAPH, MODEL, UNINTERPRETED, records

from megatron.core._parallel import baton
from support import rehearsal

pytest.importorskip("triton")
pytestmark = pytest.mark.more

EP = f"--expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall {SPLIT_OPTIMIZER}"


def against_plain(folder, flags, feature, **settings):
    paths = folder / "plain.jsonl", folder / "feature.jsonl"
    commands = [
        [MODEL, flags, "--metrics-file", paths[0]],
        [MODEL, flags, feature, "--metrics-file", paths[1]],
    ]
    plain, run = rehearsal.pretrain_each(commands, ranks=2, **settings)
    expected = records(paths[0])
    assert {"lm loss", "grad norm"} <= set().union(*expected)
    assert records(paths[1]) == expected
    return plain, run


def count_turns():
    wake = baton._Runner.wake

    def counted(runner):
        rehearsal.kernels.launches["turn"] += 1
        wake(runner)

    baton._Runner.wake = counted


def test_pairs_with_the_fused_experts_give_the_plain_bits_and_read_no_more(tmp_path):
    kernels = UNINTERPRETED.replace("grouped_mm", "triton_fused")
    flags = f"{EP} {kernels} --bf16 --global-batch-size 4 --train-iters 2"
    feature = f"--overlap-moe-expert-parallel-comm --delay-wgrad-compute {GRAPH}"
    plain, run = against_plain(tmp_path, flags, feature, prepare=count_turns)
    assert run.launches["_weight_grad"] == plain.launches["_weight_grad"] > 0
    assert "the host reads how many tokens" in " ".join(run.output.split())
    assert run.launches["turn"] > 0 == plain.launches["turn"]


def test_a_zero_bubble_step_is_captured_and_replayed(tmp_path):
    flags = f"--pipeline-model-parallel-size 2 {UNINTERPRETED} --bf16 --global-batch-size 3 --train-iters 3"
    _, run = against_plain(tmp_path, flags, f"--pipeline-schedule zero-bubble {GRAPH}", limits_waits=False)
    assert '"graph"' in (tmp_path / "feature.jsonl").read_text(), run.output
