"""Two passes that take turns, so that each computes while the other's transfer is under way.

Each has a thread, since a pass cannot be left in the middle otherwise, but only the holder of the baton runs.
It moves at fixed places in the code and never by what is ready, so all ranks make their collectives in one
order.
"""

import contextvars
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache

import torch

from megatron.core._base import hardware, phases, rng
from megatron.core._base.daemon_thread import DaemonThread

Context = Callable[[], AbstractContextManager[object]]


@dataclass
class Side:
    work: Callable[[], None]
    turn: Context
    """Entered for each of its turns. It sets what the process has only one of."""


class _Abandoned(BaseException):
    """Unwinds a side after the other has failed. `except Exception` does not stop it."""


@dataclass
class _Runner:
    side: Side
    away: Context
    errors: list[BaseException]
    """Shared with the other, oldest first."""
    other: "_Runner | None" = None
    has_ended: bool = False
    has_a_new_transfer: bool = False
    _baton: threading.Event = field(default_factory=threading.Event)
    _turn: ExitStack = field(default_factory=ExitStack)
    _depth: int = 0

    def run(self) -> None:
        _thread.runner = self
        try:
            if not self.errors:
                with self._turn:
                    self._begin_turn()
                    self.side.work()
        except _Abandoned:
            pass
        except BaseException as error:
            self.errors.append(error)
        finally:
            _thread.runner, self.has_ended = None, True

    def hand_over(self) -> None:
        if self.other is None or self.other.has_ended:
            return
        with phases.set_aside(self._depth):
            self._turn.close()
            self.let_the_other_run()
            self._begin_turn()
        if self.errors:
            raise _Abandoned

    def let_the_other_run(self) -> None:
        assert self.other is not None
        with self.away(), _own_generators():
            self.other.wake()
            self.wait_for_the_baton()

    def wake(self) -> None:
        self._baton.set()

    def wait_for_the_baton(self) -> None:
        """It needs no timeout: the other side is this rank's own work, whose collectives have theirs."""
        try:
            self._baton.wait()
        except BaseException as error:  # A signal's handler has raised, while the other side runs.
            self.errors.append(error)
            self._baton.wait()
        self._baton.clear()
        phases.follow_this_thread()

    def _begin_turn(self) -> None:
        self._turn.enter_context(self.side.turn())
        self._depth = phases.depth()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.runner: _Runner | None = None


_thread = _ThreadState()


def alternate(backward: Side, forward: Side, away: Context) -> None:
    """Run both, starting with `backward`. One that has transfers left at the other's end runs on alone.

    `forward` stays on this thread, with all that the caller has set there. `away` surrounds a side's pauses,
    to give it back what the other changes. If one side raises, the other ends too, and that error is raised.
    """
    errors: list[BaseException] = []
    first, second = _Runner(backward, away, errors), _Runner(forward, away, errors)
    first.other, second.other = second, first
    like_the_caller = _settings_of_this_thread()

    def run_backward() -> None:
        first.wait_for_the_baton()
        try:
            with like_the_caller():
                first.run()
        except BaseException as error:
            errors.append(error)
        finally:
            first.has_ended = True
            second.wake()

    context = contextvars.copy_context()
    _second_thread(os.getpid()).submit(lambda: context.run(run_backward))
    second.let_the_other_run()
    second.run()
    if not first.has_ended:
        second.let_the_other_run()
    first.other = second.other = None  # The trainer turns the collection of cycles off.
    if errors:
        raise errors[0]


def is_shared() -> bool:
    """Say whether this pass is one of two."""
    return _thread.runner is not None


def note_a_transfer() -> None:
    if runner := _thread.runner:
        runner.has_a_new_transfer = True


def hand_over() -> None:
    """Let the other pass run, unless it has had a turn since this one last started a transfer."""
    if (runner := _thread.runner) and runner.has_a_new_transfer:
        runner.has_a_new_transfer = False
        runner.hand_over()


@cache
def _second_thread(process: int) -> DaemonThread:
    """One serves all steps, as torch's libraries set up their threads and workspaces anew for each."""
    return DaemonThread("paired-backward")


@contextmanager
def _own_generators() -> Iterator[None]:
    """A recomputation turns torch's generators back, while the other pass's own layers draw from them."""
    with ExitStack() as stack:
        for device in {torch.device("cpu"), hardware.accelerator()}:
            stack.enter_context(rng.borrowed_generator(device))
        yield


def _settings_of_this_thread() -> Context:
    """Capture what torch keeps for each thread. Autograd must also stay there, and not use its own."""
    device, threads = hardware.accelerator(), torch.get_num_threads()
    stream = torch.cuda.current_stream() if device.type == "cuda" else None
    casts = {
        kind: torch.get_autocast_dtype(kind)
        for kind in {"cpu", device.type} - {"meta"}
        if torch.is_autocast_enabled(kind)
    }

    @contextmanager
    def applied() -> Iterator[None]:
        hardware.use(device)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with ExitStack() as stack:
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if stream is not None:
                stack.enter_context(torch.cuda.stream(stream))
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    return applied
