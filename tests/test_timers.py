"""Timers, on a clock that the tests move by hand."""

import contextlib
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron.core import timers as module
from megatron.core._base.errors import UserError
from megatron.core._step.timing import timed
from megatron.core.timers import Timers
from support.ranks import launch


@pytest.fixture
def clock():
    with (
        mock.patch.object(module, "perf_counter", return_value=0.0) as clock,
        mock.patch.object(torch.cuda, "is_initialized", return_value=False),
    ):
        yield clock


def spend(timers, clock, name, seconds, level=1):
    with timed(timers, name, level):
        clock.return_value += seconds


def test_spans_add_up_until_reset(clock):
    timers = Timers(1, "max")
    spend(timers, clock, "a", 2)
    spend(None, clock, "a", 100)
    spend(timers, clock, "a", 3)
    assert [timers("a").elapsed(reset=False), timers("a").elapsed(), timers("a").elapsed()] == [5, 5, 0]


def test_a_running_timer_is_read_and_keeps_running(clock):
    timer = Timers(0, "max")("interval-time", log_level=0)
    timer.start(barrier=True)
    for seconds in (2, 3):
        clock.return_value += seconds
        assert timer.elapsed() == seconds


def test_timers_above_the_level_read_no_clock_and_report_nothing(clock):
    timers = Timers(1, "minmax")
    spend(timers, clock, "forward-compute", 1, level=2)
    timers("no-level").start()
    assert timers.get_all_timers_string(["forward-compute", "no-level"]) is None
    clock.assert_not_called()


def test_an_exception_stops_the_timer_and_misuse_is_named():
    timers = Timers(2, "max")
    with pytest.raises(KeyError), timed(timers, "a", 1):
        raise KeyError
    with pytest.raises(RuntimeError, match="a is not running"):
        timers("a").stop()
    timers("a").start()
    with pytest.raises(RuntimeError, match="a is already running"):
        timers("a").start()
    with pytest.raises(UserError, match="max, minmax, all"):
        Timers(0, "mean")


def _report():
    rank, printed = dist.get_rank(), io.StringIO()
    names = ["forward-backward", "optimizer", "unused"]
    with mock.patch.object(module, "perf_counter", return_value=0.0) as clock:
        for option in ("minmax", "max", "all"):
            timers = Timers(1, option)
            spend(timers, clock, "forward-backward", 1 + rank)
            if rank == 0:
                spend(timers, clock, "optimizer", 0.5)
            seconds = timers.seconds_by_rank(names, reset=False)
            assert timers.get_all_timers_string(reset=False) == timers.get_all_timers_string(
                names, reset=False
            )
            collectives = dist.group.WORLD._get_sequence_number_for_group()
            with contextlib.redirect_stdout(printed):
                timers.log(names, normalizer=2)
            assert dist.group.WORLD._get_sequence_number_for_group() == collectives + 1
            assert timers.get_all_timers_string(names) is None
    return seconds, printed.getvalue()


def test_the_last_rank_prints_megatrons_three_formats():
    (seconds, silent), (same, printed) = launch(2, _report)
    assert seconds == same == {"forward-backward": [1, 2], "optimizer": [0.5, 0]}
    assert silent == ""
    assert printed.splitlines() == [
        "(min, max) time across ranks (ms):",
        "    forward-backward ...............................: (500.00, 1000.00)",
        "    optimizer ......................................: (250.00, 250.00)",
        "max time across ranks (ms):",
        "    forward-backward ...............................: 1000.00",
        "    optimizer ......................................: 250.00",
        "times across ranks (ms):",
        "  forward-backward:",
        "     rank  0: 500.00",
        "     rank  1: 1000.00",
        "  optimizer:",
        "     rank  0: 250.00",
    ]


def test_device_events_are_read_at_report_time_and_do_not_pile_up():
    event = mock.Mock(**{"elapsed_time.return_value": 500.0})
    with mock.patch.multiple(torch.cuda, is_initialized=lambda: True, Event=lambda enable_timing: event):
        timers = Timers(1, "max")
        for spans, waits in [(1000, 0), (500, 1500 - module._MAX_UNREAD_SPANS)]:
            for _ in range(spans):
                with timed(timers, "a", 1):
                    pass
            assert event.synchronize.call_count == waits
        assert timers("a").elapsed() == 750


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_real_events_measure_device_work():
    timers, matrix = Timers(1, "max"), torch.ones(512, 512, device="cuda")
    with timed(timers, "a", 1):
        matrix @ matrix
    assert len(timers("a")._unread) == 1 and timers("a").elapsed() > 0
