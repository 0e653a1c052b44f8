"""The start-up check of the links, and MFU."""

import re
import time

import pytest
import torch
import torch.distributed as dist
from staging import before, lines, records

from megatron.core._base import phases
from megatron.training._monitor import links
from support import rehearsal
from support.trainer import pretrain

BYTES_PER_SECOND = 400_000


def throttle():
    """Until the first step, after which nothing more is learnt by waiting."""
    before(
        dist, "all_reduce", lambda x, *_, **__: phases._recorder or time.sleep(x.nbytes / BYTES_PER_SECOND)
    )


def test_a_throttled_link_is_measured_and_named(tiny_moe, tmp_path):
    run = pretrain(tiny_moe, "--train-iters 1 --save", tmp_path, ranks=2, prepare=throttle)
    [dense] = re.findall(r"link: +DP, 2 ranks.*", (tmp_path / "startup.log").read_text())
    assert 0.4 < 1000 * float(re.search(r"bandwidth ([\d.]+) kB/s", dense)[1]) / BYTES_PER_SECOND < 2.1
    assert int(re.search(r"communication will take about (\d+)%", run.output)[1]) > 90
    [warning] = lines(run, "warning: communication will dominate")
    assert (
        re.search("Most is (expert )?DP", warning)
        and "throttled" in warning
        and "--global-batch-size" in warning
    )
    assert warning in records(tmp_path / "metrics.jsonl")[0]["findings"]
    assert run.output.splitlines().index(warning) < 20


def test_a_container_without_infiniband_is_the_first_suspect():
    def machine(host, has_infiniband, switches=()):
        return links._Machine(host, 64, True, has_infiniband, list(switches))

    causes = list(links.likely_causes([machine("a", True), machine("b", False, ["NCCL_IB_DISABLE=1"])]))
    assert (
        causes[0].startswith("no InfiniBand device for rank 1 ") and causes[1] == "NCCL_IB_DISABLE=1 is set"
    )
    assert "InfiniBand" not in str(list(links.likely_causes([machine("a", False)] * 2)))


def test_mfu_is_the_logged_rate_over_the_stated_one_and_one_rank_checks_no_link(tiny_moe):
    run = pretrain(tiny_moe, "--log-startup-details")
    peak = float(re.search(r"MFU is against ([\d,.]+) GFLOP/s", run.output)[1].replace(",", "")) * 1e9
    attention, experts, scores = 4 * 32 * 32, 2 * 2 * 32 * 32, 16 * 32
    flops = 4 * 16 * 6 * (2 * (attention + experts + scores) + 32 * 128)
    for step in run.steps:
        seconds = step["elapsed time per iteration (ms)"] / 1000
        assert step["MFU (%)"] == pytest.approx(100 * flops / seconds / peak, rel=0.1)
    assert not lines(run, "link:") and not lines(run, "warning: communication")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_measuring_allocates_no_tensor_and_leaves_zeros(dtype):
    zeros = torch.zeros(2**18)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as trace:
        assert links._peak(zeros, dtype)[0] > 0
    assert max(event.cpu_memory_usage for event in trace.events()) < zeros.nbytes / 2
    assert not zeros.any()


@pytest.mark.more
def test_a_stage_without_weights_measures_on_its_gpu_with_messages_as_long_as_the_others(tiny_moe):
    layout = "--pipeline-model-parallel-size 3 --pipeline-model-parallel-layout Et||tL"
    flags = tiny_moe, layout, "--train-iters 1 --untie-embeddings-and-output-weights --log-startup-details"
    run = rehearsal.pretrain(*flags, ranks=3, prepare=print_the_length_of_the_messages)
    assert lines(run, "link:") and len(run.steps) == 1
    [length] = set(lines(run, "longest message:"))
    assert int(length.split()[-1]) > 32 * 32  # One of the model's matrices.


def print_the_length_of_the_messages():
    before(links, "_measure", lambda _, zeros: print("longest message:", len(zeros)))
