"""How ranks learn of each other through the job's key-value store, which works while collectives are blocked.

Every rank posts its state. Of the ranks that want to know about the others, one reads all states and posts
its answer, and the rest read only that. If the reader falls silent, another takes over.
"""

import json
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import astuple, dataclass

import torch.distributed as dist

READINGS = 6
"""A rank whose beat stays the same through this many readings, a tick apart, is silent."""
_PATIENCE = 2 * READINGS
"""Ticks after which a reader that has not answered is replaced."""
_MOST_READERS = 8
_READER, _ANSWER = "watchdog/reader", "watchdog/answer"


@dataclass(frozen=True)
class State:
    beat: int = 0
    idle: float = 0
    """Seconds without progress."""
    where: str = "starting"
    waits: bool = False
    """For other ranks."""
    ended: bool = False
    is_alarmed: bool = False
    """By an error of NCCL's, or by SIGTERM."""
    has_reported: bool = False
    """The failure that ends the job."""


Judge = Callable[[Sequence[State], Collection[int]], str]
"""Words a verdict, from every rank's state and the ranks that are silent."""


@dataclass(frozen=True)
class Answer:
    """What a roll call has found. Its size does not grow with the job."""

    verdict: str
    least_idle: float
    """Of the ranks that still run."""
    some_are_silent: bool
    is_reported: bool
    first_running: int | None
    first_alarmed: int | None

    @classmethod
    def of(cls, states: Sequence[State], silent: Collection[int], judge: Judge) -> "Answer":
        running = [rank for rank, state in enumerate(states) if rank not in silent and not state.ended]
        return cls(
            judge(states, silent),
            least_idle=min((states[rank].idle for rank in running), default=float("inf")),
            some_are_silent=bool(silent),
            is_reported=any(state.has_reported for state in states),
            first_running=min(running, default=None),
            first_alarmed=min((rank for rank in running if states[rank].is_alarmed), default=None),
        )


class RollCall:
    """One rank's side. All ranks must have made theirs before any asks: reading an absent key blocks."""

    def __init__(self, store: dist.Store, rank: int, ranks: int, judge: Judge) -> None:
        self._store = store
        self._rank = rank
        self._ranks = ranks
        self._judge = judge
        self.post(State())
        if rank == 0:
            store.set(_READER, json.dumps([0, 0]))
            store.set(_ANSWER, json.dumps([0, None]))

    def post(self, state: State) -> None:
        self._store.set(f"watchdog/{self._rank}", json.dumps(astuple(state)))

    def ask(self) -> Generator[None, None, Answer | None]:
        """Ask after all ranks.

        This yields whenever a tick should pass, and returns None if reader after reader is silent.
        """
        claim = self._store.get(_READER).decode()
        first_turn = json.loads(claim)[0]
        answered_turn, _ = self._posted()
        is_vacant = answered_turn >= first_turn
        if is_vacant:
            first_turn += 1
        for _ in range(_MOST_READERS):
            if is_vacant:
                turn = json.loads(claim)[0] + 1
                own_claim = json.dumps([turn, self._rank])
                claim = self._store.compare_set(_READER, claim, own_claim).decode()
                if claim == own_claim:
                    return (yield from self._read_everyone(turn))
            for _ in range(_PATIENCE):
                yield
                turn, fields = self._posted()
                if turn >= first_turn:
                    return Answer(*fields)
            is_vacant = True
        return None

    def _posted(self) -> tuple[int, list]:
        """Return the turn of the latest answer, and its fields."""
        turn, fields = json.loads(self._store.get(_ANSWER))
        return turn, fields

    def _read_everyone(self, turn: int) -> Generator[None, None, Answer]:
        first = self._states()
        for _ in range(READINGS - 1):
            yield
            states = self._states()
            pairs = enumerate(zip(first, states, strict=True))
            silent = {rank for rank, (old, new) in pairs if new.beat == old.beat and not new.ended}
            if not silent:
                break
        answer = Answer.of(states, silent, self._judge)
        self._store.set(_ANSWER, json.dumps([turn, astuple(answer)]))
        return answer

    def _states(self) -> list[State]:
        texts = self._store.multi_get([f"watchdog/{rank}" for rank in range(self._ranks)])
        return [State(*json.loads(text)) for text in texts]
