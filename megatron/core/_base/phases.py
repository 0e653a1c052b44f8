"""Where this rank's time goes. Every instant belongs to one phase, and perhaps to one collective.

Nothing is recorded, and `phase` costs one test, unless a `Recorder` is active. On a GPU the stamps are events
on the current stream. They show a stalled host too, as the device then runs dry, and are read only once the
device has passed them.
"""

import gc
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import get_ident
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

_STAMPS_BETWEEN_READS = 1024


class Call(NamedTuple):
    """One collective."""

    name: str
    group: Any
    number: int | None = None
    """Counts the group's collectives, so it is the same on all its ranks. None for a send or receive."""


class Place(NamedTuple):
    path: tuple[str, ...] = ()
    """The open phases, outermost first."""
    call: Call | None = None


@dataclass
class Lap:
    seconds: dict[Place, float] = field(default_factory=lambda: defaultdict(float))
    calls: dict[Hashable, range] = field(default_factory=dict)
    """The numbers of the collectives that were launched, by group."""
    flights: dict[Place, list[Any]] = field(default_factory=dict)
    """The moments at which an overlapped collective was launched and, once it has, ended."""

    def flight_seconds(self) -> dict[Place, float]:
        """Return how long each overlapped collective was under way. Ask once `seconds` are complete."""
        return {place: _between(*ends) for place, ends in self.flights.items() if _has_ended(ends)}


def _has_ended(moments: list[Any]) -> bool:
    return len(moments) == 2 and (isinstance(moments[1], float) or moments[1].query())


def _between(start: Any, end: Any) -> float:
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1000


class _Open(NamedTuple):
    place: Place
    annotation: Any = None
    """Its range in torch's profiler, if one is open."""


class _Stamp(NamedTuple):
    """The moment at which the rank came to a place."""

    time: Any
    """Seconds, or on a GPU an event."""
    place: Place
    lap: Lap


class Recorder:
    """Follows one thread, and those in which autograd runs that one's backward passes."""

    def __init__(self) -> None:
        self.moves = 0
        """How often the place has changed."""
        self.annotates = False
        """Whether phases also become ranges of torch's profiler."""
        self.thread = get_ident()
        """The one that made it or, while two passes take turns, the one whose turn it is."""
        self._times_flights = False
        self._on_gpu = torch.cuda.is_initialized()
        self._stack = [_Open(Place())]
        self._launched: Counter[Hashable] = Counter()
        self._launched_earlier: Counter[Hashable] = Counter()
        self._lap = Lap()
        self._stamps: deque[_Stamp] = deque()
        self._stamp()

    @contextmanager
    def active(self) -> Iterator["Recorder"]:
        global _recorder
        _recorder = self
        gc.callbacks.append(_on_collection)
        try:
            yield self
        finally:
            gc.callbacks.remove(_on_collection)
            _recorder = None

    def end_lap(self) -> Lap:
        """Start a new lap and return the last, whose seconds are complete after `read(wait=True)`."""
        lap, self._lap = self._lap, Lap()
        lap.calls = {group: range(self._launched_earlier[group], n) for group, n in self._launched.items()}
        self._launched_earlier = self._launched.copy()
        self._stamp()
        self.read(wait=False)
        return lap

    def read(self, wait: bool) -> None:
        """Turn stamps into seconds: all of them, or those that the device has passed."""
        stamps = self._stamps
        if wait and self._on_gpu:
            stamps[-1].time.synchronize()
        for _ in range(len(stamps) - 1):
            start, end = stamps[0], stamps[1]
            if self._is_ahead_of_device(end):
                break
            start.lap.seconds[start.place] += _between(start.time, end.time)
            stamps.popleft()

    def place(self) -> Place:
        """Return where the device is, which the host may be far ahead of. Any thread may ask."""
        stamps = list(self._stamps)
        passed = bisect_left(stamps, True, key=self._is_ahead_of_device)
        return stamps[max(passed - 1, 0)].place

    def host_place(self) -> Place:
        """Return where the host is. Any thread may ask, and it makes no CUDA call."""
        return self._stack[-1].place

    def _is_ahead_of_device(self, stamp: _Stamp) -> bool:
        return self._on_gpu and not stamp.time.query()

    def _innermost_phase(self) -> str | None:
        path = self.host_place().path
        return path[-1] if path else None

    def _enter(self, name: str | None, call: Call | None = None) -> int:
        """Open a phase or a collective, and return the depth at which to `_leave` it."""
        path = self.host_place().path
        label = call.name if call else None
        if name:
            path = (*path, name)
            label = name
        annotation = None
        if self.annotates and label:
            annotation = torch.profiler.record_function(label).__enter__()
        self._stack.append(_Open(Place(path, call), annotation))
        self._stamp()
        return len(self._stack) - 1

    def _leave(self, depth: int) -> None:
        for _ in range(len(self._stack) - depth):
            if annotation := self._stack.pop().annotation:
                annotation.__exit__(None, None, None)
        self._stamp()

    def _leave_if_in(self, name: str) -> None:
        if self._innermost_phase() == name:
            self._leave(len(self._stack) - 1)

    def _stamp(self) -> None:
        self.moves += 1
        self._stamps.append(_Stamp(self._now(), self.host_place(), self._lap))

    def _now(self) -> Any:
        return event() if self._on_gpu else perf_counter()


_recorder: Recorder | None = None
_autograd = ModuleTracker()


def _mine() -> Recorder | None:
    """Return the active recorder, if it follows this thread."""
    if torch.compiler.is_compiling():  # A compiled layer's time belongs to the phase around it.
        return None
    return _recorder if _recorder and (_recorder.thread == get_ident() or _autograd.is_bw) else None


@contextmanager
def suspended() -> Iterator[None]:
    """Record nothing inside the block. An event in a CUDA graph could not be timed."""
    global _recorder
    earlier, _recorder = _recorder, None
    try:
        yield
    finally:
        _recorder = earlier


def event() -> torch.cuda.Event:
    """Record an event now, on the current stream."""
    now = torch.cuda.Event(enable_timing=True)
    now.record()
    return now


@contextmanager
def phase(name: str | None, call: Call | None = None) -> Iterator[None]:
    """Give the block's time, less that of the phases inside it, to `name`, or to `call` within it."""
    recorder = _mine() if name or call else None
    if recorder is None:
        yield
        return
    depth = recorder._enter(name, call)
    try:
        yield
    finally:
        recorder._leave(depth)
        if len(recorder._stamps) > _STAMPS_BETWEEN_READS and not call:
            recorder.read(wait=False)


def current() -> str | None:
    recorder = _mine()
    return recorder._innermost_phase() if recorder else None


def switch(name: str) -> None:
    """Spend the rest of the innermost phase as `name`."""
    if (recorder := _mine()) and len(recorder._stack) > 1:
        recorder._leave(len(recorder._stack) - 1)
        recorder._enter(name)


def depth() -> int:
    recorder = _mine()
    return len(recorder._stack) if recorder else 0


@contextmanager
def set_aside(depth: int) -> Iterator[None]:
    """Leave the phases that were opened since `depth()` gave this, and enter them again after the block."""
    recorder = _mine()
    if recorder is None:
        yield
        return
    names = [entry.place.path[-1] for entry in recorder._stack[depth:]]
    recorder._leave(depth)
    try:
        yield
    finally:
        for name in names:
            recorder._enter(name)


def follow_this_thread() -> None:
    if _recorder:
        _recorder.thread = get_ident()


@contextmanager
def timing_flights(enabled: bool) -> Iterator[None]:
    """Time the collectives launched inside to their real end, which may come long before their wait."""
    recorder = _mine() if enabled else None
    if recorder is None:
        yield
        return
    recorder._times_flights = True
    try:
        yield
    finally:
        recorder._times_flights = False


def time_flight(work: Any) -> None:
    """Follow the collective that is being launched.

    gloo calls back when it ends. NCCL does so at once, on a stream that waits for it.
    """
    if (recorder := _mine()) and recorder._times_flights:
        moments = recorder._lap.flights[recorder.host_place()] = [recorder._now()]
        work.get_future().add_done_callback(lambda _: moments.append(recorder._now()))


def in_backward(name: str, output: Tensor, input: Tensor) -> None:
    """Put backward in phase `name` from `output` to `input`, which nothing else may use."""
    if (recorder := _mine()) and output.grad_fn and input.grad_fn:

        def enter(_: Any) -> None:
            recorder._enter(name)

        output.grad_fn.register_prehook(enter)
        input.grad_fn.register_prehook(lambda _: recorder._leave_if_in(name))


def launch(name: str, group: Hashable) -> Call:
    """Number a collective. The result goes to `phase`, for the launch and again for the wait."""
    if (recorder := _mine()) is None:
        return Call(name, group)
    recorder._launched[group] += 1
    return Call(name, group, recorder._launched[group] - 1)


def _on_collection(stage: str, _: Any) -> None:
    """Time a garbage collection, also one that a script asks for in the middle of a step."""
    recorder = _mine()
    if recorder is None:
        return
    if stage == "start":
        recorder._enter("garbage")
    else:
        recorder._leave_if_in("garbage")
