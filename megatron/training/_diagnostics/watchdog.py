"""Names the rank that is stuck or gone.

Each rank posts its state to the job's key-value store, which works while the collectives are blocked. One
thread observes and judges. Another talks to the store, as that may hang too: rank 0 can be its host.
"""

import json
import os
import sys
import threading
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

import torch
import torch.distributed as dist

from megatron.core import _comm
from megatron.core._errors import RunError
from megatron.core._phases import Recorder
from megatron.training._diagnostics.timings import PHASES, phase_of
from megatron.training._diagnostics.wording import rank_names

_TICK = 0.5
_ROLL_CALL_TICKS = 6
_LINGER_TICKS = 2 * _ROLL_CALL_TICKS + 1
_GAVE_UP = "has ended the job because of the hang"


@dataclass(frozen=True)
class State:
    beat: int = 0
    idle: float = 0
    """Seconds without progress."""
    where: str = "starting"
    waits: bool = False
    """For other ranks."""
    ended: bool = False


def verdict(states: Sequence[State], silent: Collection[int]) -> str:
    """Who is at fault, then where each rank is. `silent` ranks have stopped posting."""
    busy = [rank for rank, state in enumerate(states) if not state.waits]
    if silent:
        headline = f"{rank_names(sorted(silent))} does not answer: it is stopped or gone."
    elif busy:
        rank = next((rank for rank in busy if states[rank].ended), busy[0])
        alike = [other for other in busy if states[other].where == states[rank].where]
        headline = f"{rank_names(alike)} {'' if states[rank].ended else 'is stuck '}{states[rank].where}."
    else:
        headline = "Every rank waits for another: a link is down, or they disagree on what to exchange."
    ranks_at = defaultdict(list)
    for rank, state in enumerate(states):
        ranks_at["last seen " * (rank in silent) + state.where].append(rank)
    places = sorted(ranks_at.items(), key=lambda item: len(item[1]))
    return "\n  ".join([headline, *(f"{rank_names(ranks)}: {where}" for where, ranks in places)])


class Watchdog:
    """Every rank enters it. Progress is any rank's moving on to another phase or collective."""

    def __init__(self, args: Namespace, recorder: Recorder) -> None:
        self._args, self._recorder, self._world = args, recorder, _comm.world()
        # Unasked, it only speaks up: just before NCCL's timeout would abort the process without a word.
        self._seconds = args.hang_timeout_seconds or 0.9 * 60 * args.distributed_timeout_minutes
        self._keys = [f"watchdog/{rank}" for rank in range(_comm.size(self._world))]
        self._state, self._moves = State(), 0
        self._heard: list[list[State]] | None = None
        """The answers so far, during a roll call."""
        self._stop_watching, self._stop_posting = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._poster = threading.Thread(target=self._keep_posting, name="watchdog-store", daemon=True)
        self._trainer_thread = threading.get_ident()
        self._device = torch.cuda.current_device() if torch.cuda.is_available() else -1  # -1 changes nothing.

    def __enter__(self) -> Self:
        if self._world is not None and len(self._keys) > 1:
            self._store = self._world.get_group_store().clone()  # type: ignore[attr-defined]
            self._post()
            _comm.barrier(self._world)  # Reading a key that is not there yet would block.
            self._poster.start()
        if self._poster.ident or self._args.hang_timeout_seconds:
            self._watcher.start()
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        self._stop_watching.set()
        if self._watcher.ident:
            self._watcher.join(2 * _ROLL_CALL_TICKS * _TICK)
        if not self._poster.ident:
            return
        lost_contact = isinstance(error, _comm.CollectiveError)
        if error is not None:
            text = str(error).partition(". " if lost_contact else "\n")[0][:200]
            self._end(f"has ended ({type(error).__name__}: {text})", waits=lost_contact)
        found = self._explain(*self._roll_call()) if lost_contact else None
        self._stop_posting.set()
        self._poster.join(2 * _TICK)
        if found:
            raise RunError(f"{found}\n{error}") from error

    def _watch(self) -> None:
        torch.cuda.set_device(self._device)
        reported_at = None
        while not self._stop_watching.wait(_TICK):
            self._observe()
            if self._state.idle < self._seconds or self._moves == reported_at:
                continue
            states, silent = self._roll_call()
            running = [rank for rank, state in enumerate(states) if rank not in silent and not state.ended]
            if min([self._state.idle, *(states[rank].idle for rank in running)]) < self._seconds:
                continue
            reported_at, speaks = self._moves, not running or running[0] == self._args.rank
            speaks &= all(state.where != _GAVE_UP for state in states)  # That rank has reported already.
            if speaks:
                report = f"hang: no progress for {self._seconds:g} s. {self._explain(states, silent)}"
                print(report, file=sys.stderr, flush=True)
            if self._args.hang_timeout_seconds:
                self._give_up(has_reported=speaks)

    def _give_up(self, has_reported: bool) -> None:
        """Lingers: torchrun ends all ranks with the first, and rank 0 may take the store with it."""
        if has_reported:
            self._end(_GAVE_UP, waits=False)
        for _ in range(_LINGER_TICKS if self._poster.ident else 0):
            if self._stop_watching.wait(_TICK):
                break
            self._observe()
        self._end(_GAVE_UP, waits=False)
        self._stop_posting.set()
        time.sleep(_TICK)
        os._exit(1)  # The main thread is blocked where no exception can reach it.

    def _observe(self) -> None:
        """Counts ticks rather than seconds, so that a job that was suspended as a whole has not hung."""
        earlier, moves, place = self._state, self._recorder.moves, self._recorder.place()
        if earlier.ended:
            return
        idle, self._moves = earlier.idle + _TICK if moves == self._moves else 0, moves
        where = f"in {PHASES.get(phase_of(place), 'evaluation')}"
        where += (
            f" {'after' if {'evaluation', 'save'} & {*place.path} else 'of'} step {self._step(place.path)}"
        )
        if place.call:
            where = f"waiting {where} ({place.call.name} among {_comm.size(place.call.group)} ranks)"
        elif idle and (frame := sys._current_frames().get(self._trainer_thread)):
            where += f", at {frame.f_code.co_filename}:{frame.f_lineno} ({frame.f_code.co_name})"
        self._state = State(earlier.beat + 1, idle, where, waits=place.call is not None)

    def _step(self, path: tuple[str, ...]) -> int:
        return self._args.iteration + (not {"evaluation", "save", "logging", "garbage"} & {*path})

    def _end(self, how: str, waits: bool) -> None:
        self._state = replace(self._state, where=how, waits=waits, ended=True)

    def _roll_call(self) -> tuple[list[State], set[int]]:
        """Every rank's state, and the ranks that no longer post. No states if the store does not answer."""
        if not self._poster.ident:
            return [self._state], set()
        heard: list[list[State]] = []
        self._heard, silent = heard, set()
        for _ in range(_ROLL_CALL_TICKS):
            time.sleep(_TICK)
            self._observe()
            pairs = enumerate(zip(heard[0], heard[-1], strict=True)) if heard else ()
            silent = {rank for rank, (old, new) in pairs if new.beat == old.beat and not new.ended}
            if heard and not silent:
                break
        self._heard = None
        return (heard[-1], silent) if heard and (len(heard) > 2 or not silent) else ([], set())

    def _explain(self, states: Sequence[State], silent: Collection[int]) -> str:
        if states:
            return verdict(states, silent)
        if not self._state.waits:
            return f"rank {self._args.rank} is stuck {self._state.where}. The job's store does not answer."
        return (
            "rank 0 does not answer, or the launcher on its machine: the job's store there is stopped, gone "
            f"or cut off.\n  rank {self._args.rank}: {self._state.where}"
        )

    def _keep_posting(self) -> None:
        with suppress(dist.DistError):  # The roll call notices the silence.
            while not self._stop_posting.wait(_TICK):
                self._post()
                if (heard := self._heard) is not None:
                    heard.append([State(*json.loads(text)) for text in self._store.multi_get(self._keys)])
            if self._state.ended:
                self._post()

    def _post(self) -> None:
        self._store.set(self._keys[_comm.rank(self._world)], json.dumps(astuple(self._state)))
