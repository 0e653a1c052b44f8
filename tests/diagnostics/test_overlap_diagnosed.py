"""Paired passes keep their timers, their traces and the naming of a rank at fault."""

import json
import os
import threading
import time
from functools import partial

import pytest
from staging import before, once, records
from test_hangs import EP, KILL, TIMEOUT, fail, run_at_once, spin

from megatron.core._kernels import experts
from megatron.core._parallel import comm, transfers
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from support.trainer import pretrain_each

PAIRED = f"{EP} --overlap-moe-expert-parallel-comm --moe-token-dispatcher-type alltoall --global-batch-size 8"


def in_a_paired_backward(fault, step=3):
    def checked():
        assert threading.current_thread().name == "paired-backward"
        fault()

    before(experts, "_backward", once(checked, on_rank=1, in_step=step))


@pytest.mark.more
def test_a_rank_that_hangs_dies_or_raises_behind_a_transfer_is_named(tiny_moe, tmp_path):
    faults = {"stuck": spin, "killed": KILL, "raised": fail}
    jobs = {
        name: (2, f"{PAIRED} {TIMEOUT}", None, partial(in_a_paired_backward, fault))
        for name, fault in faults.items()
    }
    runs = run_at_once(jobs, tiny_moe, tmp_path)
    assert all(run.status for run in runs.values())
    stuck = runs["stuck", 0].output
    assert "rank 1 is stuck in the experts of step 3, at " in stuck and "(spin)" in stuck, stuck
    assert "rank 0: waiting in " in stuck
    assert "rank 1 does not answer" in runs["killed", 0].output
    assert "Traceback" not in runs["killed", 0].output
    assert 'rank 1 has ended (KeyError: "a bug of the user\'s")' in runs["raised", 0].output


def killed_on_one_of_two_nodes():
    os.environ["GROUP_RANK"] = str(int(os.environ["RANK"]) // 2)
    in_a_paired_backward(KILL)


@pytest.mark.slow
def test_so_is_one_that_dies_between_the_two_hops(tiny_moe, tmp_path):
    flags = f"--expert-model-parallel-size 4 --global-batch-size 16 {TIMEOUT}"
    runs = run_at_once({"killed": (4, flags, None, killed_on_one_of_two_nodes)}, tiny_moe, tmp_path)
    assert all(run.status for run in runs.values())
    first = runs["killed", 0].output
    assert "crosses to each at most once" in first and "rank 1 does not answer" in first, first


def delay_and_trace():
    """Print when the shared expert runs, in either direction, how many transfers are then under way."""
    under_way = []
    before(transfers._Route, "depart", lambda route, *_: under_way.append(route))
    before(transfers._Route, "arrive", lambda route: under_way.pop())
    forward = SharedExpertMLP.forward

    def say(direction, *_):
        if comm.rank(comm.world()) == 0:
            print(f"shared {direction} behind {len(under_way)};")

    def traced(expert, hidden):
        say("forward")
        output = forward(expert, hidden)
        output.register_hook(partial(say, "backward"))
        return output

    SharedExpertMLP.forward = traced
    in_a_paired_backward(partial(time.sleep, 1.5), step=5)


def test_hidden_time_is_told_from_exposed_and_a_late_rank_is_blamed(tiny_moe, tmp_path):
    plain_file, paired_file = tmp_path / "plain.jsonl", tmp_path / "paired.jsonl"
    shared = "--moe-shared-expert-intermediate-size 8 --moe-shared-expert-overlap"
    profiled = "--profile --profile-step-start 1 --profile-step-end 2 --save"
    plain, paired = pretrain_each(
        [
            (
                tiny_moe,
                EP,
                shared,
                "--train-iters 1 --moe-token-dispatcher-type alltoall --metrics-file",
                plain_file,
            ),
            (
                tiny_moe,
                PAIRED,
                "--train-iters 5 --timing-log-level 2 --metrics-file",
                paired_file,
                profiled,
                tmp_path,
            ),
        ],
        ranks=2,
        prepare=delay_and_trace,
    )
    assert (
        plain.output.count("shared forward behind 1;") == plain.output.count("shared backward behind 1;") == 2
    )
    assert not records(plain_file)[0]["time"]["hidden"]
    assert "moving-bytes-hidden" in paired.output and "backward-compute" in paired.output
    late = records(paired_file)[4]["time"]
    assert late["working"]["experts"][1] > 1.5
    assert sum(ranks[0] for ranks in late["waiting"].values()) > 1
    for kind in "moving", "hidden":  # Rank 0's flight was long, but no bytes moved in that time.
        assert sum(ranks[0] for ranks in late[kind].values()) < 0.75
    assert set(late["hidden"]) <= {"dispatch", "combine"}
    assert "more than usual in the experts" in paired.output and "rank 1 spent" in paired.output
    events = json.loads((tmp_path / "rank0.pt.trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "_RoutedExpertsBackward" for event in events) == 4
