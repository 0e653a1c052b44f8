"""From the tables of all ranks to one rank's steps, with the transfers between stages spelled out.

All ranks are played against one clock. A result is sent at the tick that completes it, and both sides of a
transfer put it in their batch for that tick. Every rank thus posts its batches in the order of the clock, and
the earliest unfinished batches always match each other: there is no deadlock even if a send blocks until it
is received. The clock only orders the steps. A backward pass takes two ticks and a forward pass one, since
transfers that share a batch wait for each other unless they really come due together.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from megatron.core.pipeline_parallel._tables import Action, Pass, Schedule, WeightPass, passes

_FORWARD_TICKS = 1
_BACKWARD_TICKS = 2
_WEIGHT_TICKS = 1
"""Of those of a backward pass."""
_MAX_OPEN_EXCHANGES = 2
"""While computing. It keeps a rank that only sends from piling up its outputs."""


class Exchange(NamedTuple):
    """Start one batch of transfers. Each is keyed by the peer's rank, and named by the pass that it feeds."""

    sends: dict[int, Pass]
    receives: dict[int, Pass]

    def only(self, admits: Callable[[int], bool]) -> "Exchange":
        """Leave out the transfers of micro-batches that are given up. Their other ends do the same."""
        sends = {peer: work for peer, work in self.sends.items() if admits(work.microbatch)}
        receives = {peer: work for peer, work in self.receives.items() if admits(work.microbatch)}
        return Exchange(sends, receives)


class Wait(NamedTuple):
    """Finish the oldest open exchange."""


Step: TypeAlias = Action | Exchange | Wait


@lru_cache(maxsize=16)
def program(schedule: Schedule, rank: int) -> tuple[Step, ...]:
    """List the rank's steps. It waits for an exchange as late as the next action's inputs allow."""
    steps: list[Step] = []
    started = finished = 0
    most_open = _MAX_OPEN_EXCHANGES * (2 if schedule.paired else 1)
    arrives_with: dict[Pass, int] = {}
    for tick in _timeline(schedule):
        if action := tick.get(rank):
            inputs = (arrives_with.pop(work, 0) for work in passes(action))
            needed = max(finished, started - most_open, *inputs)
            steps.extend(Wait() for _ in range(finished, needed))
            steps.append(action)
            finished = needed
        for ended in _rounds(schedule, tick):
            exchange = _exchange(schedule, rank, ended)
            if exchange.sends or exchange.receives:
                steps.append(exchange)
                started += 1
                arrives_with |= dict.fromkeys(exchange.receives.values(), started)
    steps.extend(Wait() for _ in range(finished, started))
    return tuple(steps)


def _rounds(schedule: Schedule, tick: dict[int, Action]) -> list[dict[int, Pass]]:
    """Group the passes that end in a tick, by rank. A pair has two results, which may be for one peer."""
    ended = [(rank, work) for rank, action in tick.items() for work in passes(action)]
    if not schedule.paired:
        return [dict(ended)]
    return [{rank: work for rank, work in ended if work.is_backward == kind} for kind in (False, True)]


def _exchange(schedule: Schedule, rank: int, ended: dict[int, Pass]) -> Exchange:
    """Collect what the rank sends and receives in one round.

    A rank has one pass in it, so even a peer that is both next and previous sends only once.
    """
    exchange = Exchange(sends={}, receives={})
    ranks = schedule.ranks
    neighbourhood = {(rank - 1) % ranks, rank, (rank + 1) % ranks}
    for sender in sorted(neighbourhood & ended.keys()):
        if consumer := schedule.consumer(ended[sender]):
            if sender == rank:
                exchange.sends[consumer.stage % ranks] = consumer
            elif consumer.stage % ranks == rank:
                exchange.receives[sender] = consumer
    return exchange


def _ticks(schedule: Schedule, action: Action) -> int:
    if isinstance(action, WeightPass):
        return _WEIGHT_TICKS
    backward = _BACKWARD_TICKS - _WEIGHT_TICKS if schedule.split else _BACKWARD_TICKS
    return sum(backward if work.is_backward else _FORWARD_TICKS for work in passes(action))


def _timeline(schedule: Schedule) -> Iterator[dict[int, Action]]:
    """Yield the actions that end in each tick, by rank. A rank idles while its next one lacks an input."""
    tables = [schedule.table(rank) for rank in range(schedule.ranks)]
    heads = [next(table, None) for table in tables]
    spent = [0] * schedule.ranks
    delivered: set[Pass | None] = set()
    round_trips = schedule.ranks * schedule.chunks * schedule.microbatches
    for _ in range((_FORWARD_TICKS + _BACKWARD_TICKS) * round_trips):
        tick = {}
        for rank, action in enumerate(heads):
            if action and all(w in delivered or schedule.source(w) is None for w in passes(action)):
                spent[rank] += 1
                if spent[rank] == _ticks(schedule, action):
                    tick[rank] = action
        for rank, action in tick.items():
            for work in passes(action):
                delivered.discard(work)
                delivered.add(schedule.consumer(work))
            heads[rank], spent[rank] = next(tables[rank], None), 0
        yield tick
        if not any(heads):
            return
    raise AssertionError(f"The tables of {schedule} wait for each other at {heads}.")
