"""Names the rank that is stuck or gone, and lets a background save finish before the job ends.

The main thread may be blocked on the device, where no exception reaches it, so three others do this. One
observes and judges, and calls nothing that can hang. One talks to the job's store, whose host may be the rank
at fault. One asks the GPU how far it has come.
"""

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import torch
import torch.distributed as dist

from megatron.core import parallel_state
from megatron.core._base import phases
from megatron.core._base.errors import RunError
from megatron.core._base.phases import Place, Recorder
from megatron.core._base.wording import rank_names
from megatron.core._parallel import comm
from megatron.training import global_vars
from megatron.training._flags.args import Args
from megatron.training._monitor import nccl
from megatron.training._monitor.roll_call import READINGS, Answer, RollCall, State
from megatron.training._monitor.sigterm import Sigterm
from megatron.training._monitor.timings import PHASES, phase_of

_TICK = 0.5
_ROLL_CALL_SECONDS = READINGS * _TICK
_LINGER_SECONDS = 2 * _ROLL_CALL_SECONDS + _TICK
_HEARING_SECONDS = 3 * _TICK
"""For the others to fetch an answer, before rank 0 takes the store with it."""
_LONGEST_ROLL_CALL_TICKS = 240
_SECONDS_TO_BEGIN_A_SAVE = 60
_MOST_PLACES = 32
_AFTER_A_STEP = {"evaluation", "save"}
_COUNTED_ALREADY = {"evaluation", "save", "logging", "garbage"}
"""In these phases `args.iteration` includes the step that they belong to."""


def verdict(states: Sequence[State], silent: Collection[int]) -> str:
    """Say who is at fault, then where each rank is. `silent` ranks have stopped posting."""
    busy = [rank for rank, state in enumerate(states) if not state.waits]
    if silent:
        headline = f"{rank_names(sorted(silent))} does not answer: it is stopped or gone."
    elif busy:
        rank = next((rank for rank in busy if states[rank].ended), busy[0])
        alike = [other for other in busy if states[other].where == states[rank].where]
        if states[rank].ended:
            headline = f"{rank_names(alike)} {states[rank].where}."
        else:
            headline = f"{rank_names(alike)} is stuck {states[rank].where}."
    else:
        headline = "Every rank waits for another: a link is down, or they disagree on what to exchange."
    ranks_at = defaultdict(list)
    for rank, state in enumerate(states):
        ranks_at[f"last seen {state.where}" if rank in silent else state.where].append(rank)
    places = sorted(ranks_at.items(), key=lambda item: len(item[1]))
    lines = [f"{rank_names(ranks)}: {where}" for where, ranks in places[:_MOST_PLACES]]
    if len(places) > _MOST_PLACES:
        lines.append(f"and {len(places) - _MOST_PLACES} more places")
    return "\n  ".join([headline, *lines])


def _seconds_until_report(args: Args) -> float:
    """Return how long a standstill may last. By default it is reported before the collectives time out."""
    if args.hang_timeout_seconds:
        return args.hang_timeout_seconds
    timeout = 60 * args.distributed_timeout_minutes
    in_good_time = min(0.9 * timeout, timeout - 2 * _ROLL_CALL_SECONDS)
    return max(in_good_time, timeout / 2)


class Watchdog:
    """Reports when no rank moves on to another phase or collective. Every rank enters it."""

    def __init__(self, args: Args, recorder: Recorder) -> None:
        self._args = args
        self._recorder = recorder
        self._world = comm.world()
        self._seconds = _seconds_until_report(args)
        self._state = State()
        self._moves = 0
        self._observed_at = time.monotonic()
        self._device_place: tuple[int, Place] | None = None
        """Where the GPU was found, and the recorder's moves at the time."""
        self._question: Future[Answer | None] | None = None
        self._posts = 0
        self._stop_watching, self._stop_posting = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._poster = threading.Thread(target=self._keep_posting, name="watchdog-store", daemon=True)
        self._nccl_errors = nccl.Errors([self._world, *vars(parallel_state.default_groups()).values()])
        self._background_save = global_vars.running.get("writer")

    def __enter__(self) -> Self:
        if self._world is not None and (ranks := comm.size(self._world)) > 1:
            store = self._world.get_group_store().clone()  # type: ignore[attr-defined]
            self._everyone = RollCall(store, comm.rank(self._world), ranks, verdict)
            comm.barrier(self._world)
            self._poster.start()
        if self._poster.ident or self._args.hang_timeout_seconds or self._background_save:
            self._sigterm = Sigterm()
            self._watcher.start()
            if torch.cuda.is_initialized():
                on_gpu = torch.cuda.current_device(), phases.event()
                threading.Thread(target=self._locate, args=on_gpu, name="watchdog-gpu", daemon=True).start()
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        self._stop_watching.set()
        if not self._watcher.ident:
            return
        try:
            self._watcher.join(2 * _ROLL_CALL_SECONDS)
            found = self._leave(error)
            self._finish_save()
            if error is None and self._sigterm.is_fatal():
                self._sigterm.end_process()
        finally:
            self._sigterm.close()
        if found:
            raise RunError(f"{found}\n{error}") from error

    def _leave(self, error: BaseException | None) -> str | None:
        """Tell the others of an error. Return who is at fault if it is a collective's."""
        if not self._poster.ident:
            return None
        lost_contact = isinstance(error, comm.CollectiveError)
        found = None
        if error is not None:
            text = str(error).partition(". " if lost_contact else "\n")[0][:200]
            self._end(f"has ended ({type(error).__name__}: {text})", waits=lost_contact)
        if lost_contact:
            found = self._explain(self._roll_call())
            time.sleep(_HEARING_SECONDS)
        self._stop_posting.set()
        self._poster.join(2 * _TICK)
        return found

    def _watch(self) -> None:
        reported_at = None
        has_seen_sigterm = False
        while not self._stop_watching.wait(_TICK):
            self._observe()
            if failure := self._nccl_errors.first():
                self._on_nccl_error(failure)
            elif not has_seen_sigterm and self._sigterm.has_come():
                has_seen_sigterm = True
                self._on_sigterm()
            elif has_seen_sigterm and self._is_too_stuck_to_save():
                self._wind_up("has ended (SIGTERM)", None)
                self._sigterm.end_process()
            elif self._state.idle >= self._seconds and self._moves != reported_at:
                is_a_hang = self._on_standstill()
                if is_a_hang:
                    reported_at = self._moves

    def _on_standstill(self) -> bool:
        """Report a hang, and return whether it is one. That takes every rank's standing still."""
        answer = self._roll_call()
        if self._state.idle < self._seconds or (answer and answer.least_idle < self._seconds):
            return False
        speaks = True
        if answer is not None:
            speaks = not answer.is_reported and answer.first_running in (None, self._args.rank)
        if speaks:
            _say(f"hang: no progress for {self._seconds:g} s. {self._explain(answer)}")
        if self._args.hang_timeout_seconds:
            self._state = replace(self._state, has_reported=speaks)
            self._linger(_LINGER_SECONDS)
            self._wind_up("has ended the job because of the hang", answer)
            os._exit(1)
        return True

    def _on_nccl_error(self, failure: str) -> None:
        answer = self._raise_alarm()
        if answer and not answer.some_are_silent and not answer.least_idle:
            # A rank that was still moving is not stuck. It may be about to wait for the same collective.
            answer = self._roll_call()
        if answer is None or self._is_speaker(answer):
            self._report(f"error on rank {self._args.rank}: {failure}. {self._explain(answer)}")
        self._linger(nccl.DUMP_SECONDS)
        self._wind_up(f"has ended, as {failure}", answer)
        os._exit(1)

    def _on_sigterm(self) -> None:
        """Find out whether the signal means that a rank has died, or just that the job's time is up."""
        answer = self._raise_alarm()
        if self._stop_watching.is_set():  # The main thread is leaving, with an account of its own.
            return
        if answer and answer.some_are_silent and self._is_speaker(answer):
            self._report(f"SIGTERM on rank {self._args.rank}. {answer.verdict}")
        # The trainer's own handler would wait for a save, which needs every rank.
        cannot_save = self._args.save and (answer is None or answer.some_are_silent)
        if not (self._sigterm.is_fatal() or cannot_save):
            self._state = replace(self._state, is_alarmed=False)
            return
        self._linger(_HEARING_SECONDS)
        if not self._stop_watching.is_set():
            self._wind_up("has ended (SIGTERM)", answer)
            self._sigterm.end_process()

    def _is_too_stuck_to_save(self) -> bool:
        """Say whether all ranks stand still, so that the save which SIGTERM asked for will not begin."""
        if not self._args.save or "save" in self._recorder.host_place().path:
            return False
        if self._state.idle < _SECONDS_TO_BEGIN_A_SAVE:
            return False
        answer = self._roll_call()
        return answer is None or answer.least_idle >= _SECONDS_TO_BEGIN_A_SAVE

    def _raise_alarm(self) -> Answer | None:
        self._state = replace(self._state, is_alarmed=True)
        return self._roll_call()

    def _is_speaker(self, answer: Answer) -> bool:
        return not answer.is_reported and answer.first_alarmed in (None, self._args.rank)

    def _report(self, text: str) -> None:
        _say(text)
        self._state = replace(self._state, has_reported=True)

    def _linger(self, seconds: float) -> None:
        """Stay a while: torchrun ends all ranks with the first, and rank 0 may take the store with it."""
        if not self._poster.ident:
            return
        for _ in range(round(seconds / _TICK)):
            if self._stop_watching.wait(_TICK):
                break
            self._observe()

    def _wind_up(self, how: str, answer: Answer | None) -> None:
        self._end(how)
        self._stop_posting.set()
        if self._poster.ident:
            self._poster.join(2 * _TICK)
        if answer is None or not answer.some_are_silent:  # A save needs every rank.
            self._finish_save()

    def _finish_save(self) -> None:
        if self._background_save:
            self._background_save.join()

    def _observe(self) -> None:
        """Bring this rank's state up to date.

        A long gap counts as a short one, so that a job that was suspended as a whole has not hung.
        """
        earlier = self._state
        if earlier.ended:
            return
        moves, now = self._recorder.moves, time.monotonic()
        gap = min(now - self._observed_at, 2 * _TICK)
        idle = earlier.idle + gap if moves == self._moves else 0
        self._moves, self._observed_at = moves, now
        place = self._place(moves)
        where = self._describe(place)
        if place.call:
            where = f"waiting {where} ({place.call.name} among {comm.size(place.call.group)} ranks)"
        elif idle and (frame := sys._current_frames().get(self._recorder.thread)):
            where += f", at {frame.f_code.co_filename}:{frame.f_lineno} ({frame.f_code.co_name})"
        waits = place.call is not None
        self._state = replace(earlier, beat=earlier.beat + 1, idle=idle, where=where, waits=waits)

    def _locate(self, device: int, long_past: torch.cuda.Event) -> None:
        """Follow the GPU while the host stands still, as the host may be far ahead of it.

        A query holds the interpreter's lock, and blocks while a call of the main thread's holds the driver's.
        That would stop every thread. So a wait comes first, which blocks alike but lets the others run.
        """
        with suppress(RuntimeError):  # After a CUDA error, the host's place has to do.
            torch.cuda.set_device(device)
            while not self._stop_watching.wait(_TICK):
                if self._state.idle >= _TICK:
                    long_past.synchronize()
                    self._device_place = self._recorder.moves, self._recorder.place()

    def _place(self, moves: int) -> Place:
        """Return the GPU's place if it was found since the host last moved, or else the host's."""
        if found := self._device_place:
            moves_then, place = found
            if moves_then == moves:
                return place
        return self._recorder.host_place()

    def _describe(self, place: Place) -> str:
        step = self._args.iteration
        if _COUNTED_ALREADY.isdisjoint(place.path):
            step += 1
        relation = "of" if _AFTER_A_STEP.isdisjoint(place.path) else "after"
        return f"in {PHASES.get(phase_of(place), 'evaluation')} {relation} step {step}"

    def _end(self, how: str, waits: bool = False) -> None:
        self._state = replace(self._state, where=how, waits=waits, ended=True)

    def _roll_call(self) -> Answer | None:
        """Ask after all ranks. The result is None if the store does not answer."""
        if not self._poster.ident:
            return Answer.of([self._state], set(), verdict)
        question = self._question = Future()
        posts, quiet_ticks = self._posts, 0
        for _ in range(_LONGEST_ROLL_CALL_TICKS):
            with suppress(TimeoutError):
                return question.result(_TICK)
            self._observe()
            quiet_ticks = quiet_ticks + 1 if self._posts == posts else 0
            posts = self._posts
            if quiet_ticks >= READINGS:
                break
        return None

    def _explain(self, answer: Answer | None) -> str:
        if answer:
            return answer.verdict
        if not self._state.waits:
            return f"rank {self._args.rank} is stuck {self._state.where}. The job's store does not answer."
        return (
            "rank 0 does not answer, or the launcher on its machine: the job's store there is stopped, gone "
            f"or cut off.\n  rank {self._args.rank}: {self._state.where}"
        )

    def _keep_posting(self) -> None:
        asking: Generator[None, None, Answer | None] | None = None
        with suppress(dist.DistError):  # A roll call notices the silence.
            while not self._stop_posting.wait(_TICK):
                self._everyone.post(self._state)
                self._posts += 1
                if self._question is None or self._question.done():
                    continue
                asking = asking or self._everyone.ask()
                try:
                    next(asking)
                except StopIteration as done:
                    self._question.set_result(done.value)
                    asking = None
            if self._state.ended:
                self._everyone.post(self._state)


def _say(text: str) -> None:
    with suppress(OSError):  # The launcher may have taken the other end with it.
        print(text, file=sys.stderr, flush=True)
