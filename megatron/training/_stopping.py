"""When a run stops or saves for a reason that one rank alone may know of: a signal, or the clock.

Steps make no collective for it. A thread on each rank watches the job's store. Once some rank posts a
request there, each thread holds its rank where it is and says how far that is, and all go on to the furthest
of those places. A place is a pass, which is a step or a batch of validation, and a micro-batch in it.
"""

import json
import math
import signal
import threading
import time
import uuid
from typing import Any, NamedTuple, Self

import torch.distributed as dist

from megatron.core._base.errors import RunError
from megatron.core._parallel import comm
from megatron.training import _launcher
from megatron.training._flags.args import Args

_TICK = 0.5
_PAUSE = 0.01
_SECONDS_TO_FINISH_A_PASS = 5
"""After a signal. torchrun kills the ranks after 30, and the save needs the rest."""


class GivenUp(Exception):
    """A signal has ended the pass early. All ranks raise it."""


class _Request(NamedTuple):
    reason: str | None
    """Why to stop. None asks only for a save."""
    cuts: bool = False
    """The pass under way need not end."""


class Stopping:
    """Makes the ranks agree on where to stop or save.

    All enter it, ask `admits` before each micro-batch, and call `end_pass` after each pass.
    """

    def __init__(self, args: Args) -> None:
        self._args = args
        self.reason: str | None = None
        """Why the run stops, alike on all ranks, once `admits` or `end_pass` has found that it does."""
        self._changed = threading.Condition()
        self._wake, self._closed = threading.Event(), threading.Event()
        self._pass, self._microbatch = 0, -1
        self._is_held = False
        self._failure: str | None = None
        self._limit, self._agreed = (math.inf, math.inf), _Request(None)
        self._save_after: float = math.inf
        self._signal: tuple[str, float] | None = None
        self._deadline = math.inf
        if args.exit_duration_in_mins:
            left = 60 * args.exit_duration_in_mins - _launcher.seconds_since_launch(args._read_at)
            self._deadline = time.monotonic() + left
        self._next_save = math.inf
        self._rank, self._ranks = comm.rank(comm.world()), comm.size(comm.world())
        self._handlers: dict[int, Any] = {}
        self._is_needed = bool(args.save or args.exit_signal_handler or args.exit_duration_in_mins)

    def __enter__(self) -> Self:
        if not self._is_needed:
            return self
        world = comm.world()
        store: dist.Store = dist.HashStore()
        if world and comm.size(world) > 1:
            store = world.get_group_store().clone()  # type: ignore[attr-defined]
        self._store = dist.PrefixStore(comm.all_gather_objects(uuid.uuid4().hex, world)[0], store)
        self.saved()
        self._thread = threading.Thread(target=self._serve, name="stopping", daemon=True)
        self._thread.start()
        wants_signals = self._args.exit_signal_handler or (self._args.save and not self._args.skip_train)
        if wants_signals and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                is_usual = signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
                if is_usual or (number == signal.SIGTERM and self._args.exit_signal_handler):
                    self._handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        if not self._is_needed:
            return
        try:
            if error is None:  # Until every rank is past its last question, it may need this one's answer.
                comm.barrier(comm.world())
        finally:
            self._closed.set()
            self._wake.set()
            self._thread.join(2 * _TICK)
            for number, handler in self._handlers.items():
                signal.signal(number, handler)

    def admits(self, microbatch: int) -> bool:
        with self._changed:
            self._wait_for_agreement()
            if (self._pass, microbatch) > self._limit:
                self.reason = self._agreed.reason
                return False
            self._microbatch = max(self._microbatch, microbatch)
            return True

    def end_pass(self) -> None:
        with self._changed:
            self._wait_for_agreement()
            if self._pass >= self._limit[0]:
                self.reason = self._agreed.reason
            else:
                self._pass, self._microbatch = self._pass + 1, -1

    @property
    def is_time_to_save(self) -> bool:
        """Ask after `end_pass`. It is alike on all ranks."""
        return self._pass > self._save_after

    def saved(self) -> None:
        with self._changed:
            if self.is_time_to_save:
                self._save_after = math.inf
            if self._args.save and (minutes := self._args.save_interval_minutes) and self._rank == 0:
                self._next_save = time.monotonic() + 60 * minutes

    def _on_signal(self, number: int, _: object) -> None:
        if self._signal is None:
            self._signal = f"received {signal.Signals(number).name}", time.monotonic()
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    def _wish(self) -> _Request | None:
        """Say what this rank wants that is not yet agreed."""
        now = time.monotonic()
        if self._signal and not self._agreed.cuts:
            reason, when = self._signal
            is_late = now > when + _SECONDS_TO_FINISH_A_PASS
            if is_late or self._agreed.reason is None:
                return _Request(reason, cuts=is_late)
        if self._agreed.reason is None and now > self._deadline:
            return _Request(f"--exit-duration-in-mins {self._args.exit_duration_in_mins}")
        if self._agreed.reason is None and now > self._next_save:
            return _Request(None)
        return None

    def _wait_for_agreement(self) -> None:
        if not (self._is_held or self._wish()):
            return
        self._wake.set()
        minutes = self._args.distributed_timeout_minutes
        self._changed.wait_for(lambda: self._failure or not (self._is_held or self._wish()), 60 * minutes)
        if self._is_held or self._failure:
            cause = self._failure or f"one did not answer within --distributed-timeout-minutes {minutes}"
            raise RunError(f"The ranks cannot agree on where to save or stop: {cause}.")

    def _serve(self) -> None:
        turn = 0
        try:
            while not self._closed.is_set():
                self._wake.wait(_TICK)
                self._wake.clear()
                if wish := self._wish():
                    self._store.compare_set(f"{turn}/request", "", json.dumps(wish))
                if self._store.check([f"{turn}/request"]):
                    self._agree(turn)
                    turn += 1
        except (dist.DistError, TimeoutError) as error:
            with self._changed:
                self._failure = str(error).partition("\n")[0]
                self._changed.notify_all()

    def _agree(self, turn: int) -> None:
        request = _Request(*json.loads(self._store.get(f"{turn}/request")))
        with self._changed:
            self._is_held = True
            microbatch = self._microbatch if request.cuts else math.inf
            place = self._pass, microbatch
        self._store.set(f"{turn}/{self._rank}", json.dumps(place))
        if self._rank == 0:
            furthest = max(self._values([f"{turn}/{rank}" for rank in range(self._ranks)]))
            self._store.set(f"{turn}/limit", json.dumps(furthest))
        ((last_pass, last_microbatch),) = self._values([f"{turn}/limit"])
        with self._changed:
            if request.reason is None:
                self._save_after, self._next_save = min(self._save_after, last_pass), math.inf
            else:
                self._limit, self._agreed = (last_pass, last_microbatch), request
            self._is_held = False
            self._changed.notify_all()

    def _values(self, keys: list[str]) -> list[Any]:
        """Poll for them, since a thread that is blocked in the store can abort the process at its end."""
        deadline = time.monotonic() + 60 * self._args.distributed_timeout_minutes
        while not self._store.check(keys):
            if self._closed.wait(_PAUSE) or time.monotonic() > deadline:
                raise TimeoutError("a rank does not answer")
        return [json.loads(self._store.get(key)) for key in keys]
