"""A late rank is named with its phase, and waiting is told apart from moving bytes."""

import gc
import re
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from staging import before, lines, once, records

from megatron.core._base import phases
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.transformer.moe._experts import RoutedExperts
from megatron.core.transformer.moe.router import TopKRouter
from megatron.training import _loop, checkpointing, get_args
from megatron.training._monitor.slow_steps import HISTORY, alarm
from megatron.training._monitor.timings import MOVING, PHASES, WAITING, WORKING
from support.trainer import pretrain

DELAY = 1.0
"""Seconds, at least. It grows with the steps, so that it stands out on a loaded machine too."""
ROW = {name: row for row, name in enumerate(PHASES)}
HEALTHY = np.load(Path(__file__).with_name("healthy_run.npz"))["seconds"].astype(np.float32)
"""The "time" of a tiny model's 500 steps at EP 2, on two cores that a dozen other processes were using."""


def alarms(steps):
    found = {n: alarm(steps[max(n - HISTORY, 0) : n], step) for n, step in enumerate(steps)}
    return {n: text for n, text in found.items() if text}


@pytest.mark.parametrize("slowdown", [1, 100])
def test_a_healthy_noisy_run_raises_no_alarm(slowdown):
    totals = HEALTHY.sum((2, 3)).max(1)
    assert len(totals) == 500 and totals.max() > 2.5 * totals.min()
    assert not alarms(slowdown * HEALTHY)


def test_a_delay_after_the_last_collective_is_blamed_once_although_it_is_waited_for_in_the_next_step():
    steps = HEALTHY[:60].copy()
    steps[30, 1, ROW["garbage"], WORKING] += 5
    steps[31, 0, ROW["dispatch"], WAITING] += 5
    found = alarms(steps)
    assert list(found) == [30] and re.search(r"rank 1 spent 5\.\d+ s .* in garbage collection$", found[30])


def test_a_slow_transfer_blames_no_rank_and_a_common_delay_all():
    steps = HEALTHY[:60].copy()
    steps[20, :, ROW["gradient-sync"], MOVING] += 5
    steps[40, :, ROW["data"], WORKING] += 5
    found = alarms(steps)
    assert "no rank was late, but communication in gradient sync" in found[20]
    assert "every rank spent" in found[40] and len(found) == 2


_starts = []


def time_steps():
    before(_loop.Trainer, "train_step", lambda *_: _starts.append(time.perf_counter()))


def sleep(times=1):
    time.sleep(times * max(DELAY, 10 * np.median(np.diff(_starts))))


def stage_delays():
    def stall_in_backward(experts, tokens, *_):
        tokens.register_hook(in_backward)

    def read_slowly(dataset, number):
        if number == 46 and _starts:  # Of rank 1's share of step 12. Reading ahead hides four steps of this.
            sleep(times=2)

    class SlowToFree:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            sleep()

    time_steps()
    in_backward = once(sleep, 0, 6)
    before(TopKRouter, "forward", once(sleep, 1, 4))
    before(RoutedExperts, "forward", stall_in_backward)
    before(GPTDataset, "__getitem__", read_slowly)
    before(TopKRouter, "routing", once(SlowToFree, 0, 14))
    before(checkpointing, "save", once(sleep, 1, 16))
    for rank in (0, 1):
        before(dist, "all_to_all_single", once(sleep, rank, 18))


@pytest.fixture(scope="module")
def delayed(tiny_moe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("delayed")
    flags = "--train-iters 19 --save-interval 15 --expert-model-parallel-size 2 --timing-log-level 1"
    run = pretrain(tiny_moe, flags, "--timing-log-option all --save", folder, ranks=2, prepare=stage_delays)
    return run, records(folder / "metrics.jsonl")


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (4, "rank 1 spent .* in the router"),
        (6, "rank 0 spent .* in the experts"),
        (12, "rank 1 spent .* in data loading"),
        (14, "rank 0 spent .* in garbage collection"),
        (16, "rank 1 spent .* in a checkpoint save"),
        (18, "no rank was late, but communication in (token dispatch|combining expert outputs) .*"),
    ],
)
def test_the_line_names_the_true_cause(delayed, step, cause):
    run, steps = delayed
    [line] = lines(run, f"slow step {step}:")
    assert re.search(f"; {cause}$", line) and "all-" not in line
    assert line in steps[step - 1]["findings"]


def test_waiting_for_a_late_rank_is_not_moving_bytes(delayed):
    def on_rank_0(step, kind):
        return sum(ranks[0] for ranks in delayed[1][step - 1]["time"][kind].values())

    assert on_rank_0(4, "waiting") > max(0.8 * DELAY, 2 * on_rank_0(4, "moving"))
    assert on_rank_0(18, "moving") > max(0.8 * DELAY, on_rank_0(18, "waiting"))


def test_the_table_of_timers_shows_the_same(delayed):
    table = re.search(r"iteration +4/.*?times across ranks(.*?)iteration +5/", delayed[0].output, re.S)[1]
    rows = re.findall(r"  (\S+):\n +rank  0: (\S+)\n +rank  1: (\S+)", table)
    ms = {name: [float(first), float(second)] for name, first, second in rows}
    assert {"dispatch", "experts", "combine", "moving-bytes", "all-grads-sync"} <= ms.keys()
    assert ms["router"][1] >= max(1000 * DELAY, 2 * ms["router"][0])
    assert ms["waiting-for-ranks"][0] > 800 * DELAY


def stage_late_first_stage():
    time_steps()
    before(TopKRouter, "forward", once(sleep, 0, 4))


def test_a_late_pipeline_stage_is_named_at_the_next_log_line(tiny_moe):
    flags = "--train-iters 6 --log-interval 100 --pipeline-model-parallel-size 2"
    [line] = lines(pretrain(tiny_moe, flags, ranks=2, prepare=stage_late_first_stage), "slow step 4:")
    assert re.search("rank 0 spent .* in the router$", line)


def print_collections():
    def note(stage, details):
        if stage == "start" and phases._recorder:
            print(f"collected {details['generation']} after {get_args().iteration}")

    gc.callbacks.append(note)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--manual-gc-interval 3", [(1, 1), (1, 2), (2, 3), (1, 4)]),
        ("--manual-gc --manual-gc-interval 4 --eval-iters 1 --eval-interval 3", [(2, 3), (2, 4)]),
        ("--manual-gc --no-manual-gc-eval --eval-iters 1 --eval-interval 3", []),
    ],
)
def test_garbage_is_collected_on_schedule_on_all_ranks(tiny_moe, flags, expected):
    run = pretrain(tiny_moe, flags, ranks=2, prepare=print_collections)
    assert lines(run, "collected") == 2 * [f"collected {age} after {step}" for age, step in expected]


class FakeEvent:
    """Of a device that has got as far as `now`, and takes a second from one event to the next."""

    recorded = now = waits = 0

    def __init__(self, enable_timing):
        pass

    def record(self):
        self.time = FakeEvent.recorded = FakeEvent.recorded + 1

    def query(self):
        return self.time <= FakeEvent.now

    def synchronize(self):
        FakeEvent.now, FakeEvent.waits = self.time, FakeEvent.waits + 1

    def elapsed_time(self, end):
        assert end.query()
        return 1000.0 * (end.time - self.time)


def test_on_a_gpu_only_a_report_waits_and_the_place_is_the_devices():
    with (
        mock.patch.multiple(torch.cuda, is_initialized=lambda: True, Event=FakeEvent),
        mock.patch.object(gc, "callbacks", []),
        phases.Recorder().active() as recorder,
    ):
        for name in ("router", "experts") * 1000:
            with phases.phase(name):
                pass
        FakeEvent.now = 4
        lap = recorder.end_lap()
        assert recorder.place().path == ("experts",) and FakeEvent.waits == 0
        recorder.read(wait=True)
    assert FakeEvent.waits == 1
    assert {place.path: time for place, time in lap.seconds.items()} == {
        (): 2001,
        ("router",): 1000,
        ("experts",): 1000,
    }
