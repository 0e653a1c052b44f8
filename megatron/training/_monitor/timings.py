"""Each rank's seconds in each phase of a step, split into working, waiting and moving bytes.

The last rank to reach a collective waits for no one. So the shortest time that any rank spent in it is the
transfer, and the rest is waiting. Only durations are compared: this needs no barrier and no common clock.

An overlapped collective is also timed from its launch to its end. The shortest such flight is the whole
transfer, and the part of it for which no rank was blocked is hidden.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from megatron.core import parallel_state
from megatron.core._base.phases import Call, Lap, Place
from megatron.core._parallel import comm

PHASES = {
    "data": "data loading",
    "forward": "the forward pass",
    "router": "the router",
    "dispatch": "token dispatch",
    "experts": "the experts",
    "combine": "combining expert outputs",
    "backward": "the backward pass",
    "graph": "the CUDA graph of the forward and backward passes",
    "capture": "capturing and proving the CUDA graph",
    "pipeline": "the pipeline's exchange",
    "gradient-sync": "gradient sync",
    "optimizer": "the optimizer",
    "parameter-sync": "parameter sync",
    "garbage": "garbage collection",
    "save": "a checkpoint save",
    "logging": "logging",
    "other": "code between the phases",
}
KINDS = ("working", "waiting", "moving", "hidden")
"""The first three add up to the step. Hidden transfers ran during that time."""
WORKING, WAITING, MOVING, HIDDEN = range(len(KINDS))
_ROWS = {name: row for row, name in enumerate(PHASES)}


def phase_of(place: Place) -> str:
    if place.path:
        return place.path[-1]
    return "pipeline" if place.call and place.call.number is None else "other"


def gather(laps: Sequence[Lap]) -> np.ndarray:
    """Gather seconds [laps, ranks, PHASES, KINDS], without evaluations.

    It makes one collective for each group in use.
    """
    flights = [lap.flight_seconds() for lap in laps]
    transfers = _transfers(laps, flights)
    own = np.zeros((len(laps), len(PHASES), len(KINDS)), np.float32)
    for table, lap, under_way in zip(own, laps, flights, strict=True):
        for place, seconds in lap.seconds.items():
            if "evaluation" in place.path:
                continue
            row = table[_ROWS[phase_of(place)]]
            if place.call is None:
                row[WORKING] += seconds
            else:
                moving = seconds * transfers.get(place.call, _UNKNOWN).share_moving
                row[MOVING] += moving
                row[WAITING] += seconds - moving
        for place in under_way:
            table[_ROWS[phase_of(place)], HIDDEN] += transfers.get(place.call, _UNKNOWN).hidden
    world = comm.world()
    everyone = comm.all_gather(torch.from_numpy(own)[None].to(comm.device(world)), world)
    return everyone.cpu().numpy().swapaxes(0, 1)


class _Transfer(NamedTuple):
    share_moving: float
    """Of this rank's time in the collective."""
    hidden: float
    """Seconds for which it moved bytes while this rank worked."""


_UNKNOWN = _Transfer(share_moving=0, hidden=0)


def _transfers(laps: Sequence[Lap], flights: Sequence[dict[Place, float]]) -> dict[Call | None, _Transfer]:
    """Judge each collective by the rank that spent least time in it, and the one that launched it last.

    Only for the parallel axes. The whole world meets just to log or save, which counts as waiting.
    """
    spent: dict[Any, dict[int | None, list[float]]] = {}  # Seconds blocked, and seconds under way.
    for group in dict.fromkeys(vars(parallel_state.default_groups()).values()):
        if numbers := [number for lap in laps for number in lap.calls.get(group, ())]:
            spent[group] = {number: [0.0, 0.0] for number in numbers}
    calls = {}
    for column, tables in enumerate(([lap.seconds for lap in laps], flights)):
        for (_, call), seconds in (entry for table in tables for entry in table.items()):
            if call and call.number in spent.get(call.group, ()):
                calls[call] = spent[call.group][call.number]
                calls[call][column] += seconds
    minima = {
        group: comm.start_all_reduce(
            torch.tensor(list(own.values()), device=comm.device(group)), group, "min"
        )
        for group, own in spent.items()
    }
    least = {
        group: dict(zip(own, minima[group].wait().tolist(), strict=True)) for group, own in spent.items()
    }
    transfers: dict[Call | None, _Transfer] = {}
    for call, (blocked, _) in calls.items():
        least_blocked, shortest_flight = least[call.group][call.number]
        share_moving = min(least_blocked / (blocked or 1), 1)
        transfers[call] = _Transfer(share_moving, hidden=max(shortest_flight - least_blocked, 0))
    return transfers


def as_timers(table: np.ndarray) -> dict[str, list[float]]:
    """Return rows for the table of timers, from seconds [ranks, PHASES, KINDS]."""
    rows = {
        name: table[:, _ROWS[name], WORKING] + table[:, _ROWS[name], MOVING]
        for name in ("router", "dispatch", "experts", "combine")
    }
    rows |= {"waiting-for-ranks": table[..., WAITING].sum(1), "moving-bytes": table[..., MOVING].sum(1)}
    rows["moving-bytes-hidden"] = table[..., HIDDEN].sum(1)
    return {name: seconds.tolist() for name, seconds in rows.items() if seconds.any()}
