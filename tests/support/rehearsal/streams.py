"""Streams and events, as vector clocks.

Work runs at once, on the host. A clock says how much of each stream's work is sure to have ended on a GPU.
"""

import itertools
import threading
from time import perf_counter

import torch

from support.rehearsal import faults, waits

LOCK = threading.RLock()
_numbers = itertools.count()
_all = []
_host = {}
"""What the host has waited for."""
_polled = {}
"""What the host has seen to be complete, also by polling a timing event, which orders no memory here."""


def _join(clock, other):
    with LOCK:
        for stream, tick in list(other.items()):
            clock[stream] = max(clock.get(stream, 0), tick)


def host_has_seen(stream, tick):
    return _host.get(stream, 0) >= tick


class Stream:
    """Stands for `torch.cuda.Stream`."""

    def __init__(self, device=None, priority=0, name=None):
        self.cuda_stream = next(_numbers)
        self.name = name or f"stream {self.cuda_stream}"
        self.device = torch.device("cuda", current.index)
        self._clock = {self: 0}
        _all.append(self)

    def launch(self):
        """Queue one piece of work, and return its tick."""
        self._clock[self] += 1
        return self._clock[self]

    def comes_after(self, stream, tick):
        return self._clock.get(stream, 0) >= tick or host_has_seen(stream, tick)

    def wait_stream(self, other):
        _join(self._clock, other._clock)

    def wait_event(self, event):
        _join(self._clock, event._clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self, why="Stream.synchronize"):
        waits.note(why)
        _join(_host, self._clock)

    def query(self):
        _join(_host, self._clock)
        return True

    def __enter__(self):
        current.streams.append(self)
        return self

    def __exit__(self, *error):
        current.streams.pop()


class Event:
    """Stands for `torch.cuda.Event`."""

    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self._is_timed, self._clock, self._time = enable_timing, {}, None

    def record(self, stream=None):
        stream = stream or current_stream()
        stream.launch()
        self._clock, self._time = dict(stream._clock), perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        if not self._is_known_complete():
            waits.note("Event.synchronize")
        _join(_host, self._clock)

    def query(self):
        _join(_polled if self._is_timed else _host, self._clock)
        return True

    def elapsed_time(self, end):
        for event in (self, end):
            if not event._is_timed or event._time is None:
                faults.fail("elapsed_time needs two recorded events with enable_timing=True")
            if not event._is_known_complete():
                faults.fail("elapsed_time of an event that may not be complete")
        return 1000 * (end._time - self._time)

    def _is_known_complete(self):
        return all(
            host_has_seen(stream, tick) or _polled.get(stream, 0) >= tick
            for stream, tick in self._clock.items()
        )


class _Current(threading.local):
    """As in CUDA, each thread starts on the first card and on the default stream."""

    def __init__(self):
        self.index = 0
        self.streams = []


current = _Current()
DEFAULT = Stream(name="the default stream")


def current_stream(device=None):
    return current.streams[-1] if current.streams else DEFAULT


def synchronize(device=None):
    waits.note("torch.cuda.synchronize")
    for stream in list(_all):
        _join(_host, stream._clock)
