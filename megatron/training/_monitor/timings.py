"""Each rank's seconds in each phase of a step, split into working, waiting and moving bytes.

The last rank to reach a collective waits for no one. So the shortest time that any rank spent in it is the
transfer, and the rest is waiting. Only durations are compared: this needs no barrier and no common clock.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from megatron.core import parallel_state
from megatron.core._base.phases import Lap, Place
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
KINDS = ("working", "waiting", "moving")
WORKING, WAITING, MOVING = range(len(KINDS))
_ROWS = {name: row for row, name in enumerate(PHASES)}


def phase_of(place: Place) -> str:
    if place.path:
        return place.path[-1]
    return "pipeline" if place.call and place.call.number is None else "other"


def gather(laps: Sequence[Lap]) -> np.ndarray:
    """Gather seconds [laps, ranks, PHASES, KINDS], without evaluations.

    It makes one collective for each group in use.
    """
    shares = _shares_moving(laps)
    own = np.zeros((len(laps), len(PHASES), len(KINDS)), np.float32)
    for table, lap in zip(own, laps, strict=True):
        for place, seconds in lap.seconds.items():
            if "evaluation" in place.path:
                continue
            row = table[_ROWS[phase_of(place)]]
            if (call := place.call) is None:
                row[WORKING] += seconds
            else:
                moving = seconds * shares.get(call.group, {}).get(call.number, 0)
                row[MOVING] += moving
                row[WAITING] += seconds - moving
    world = comm.world()
    everyone = comm.all_gather(torch.from_numpy(own)[None].to(comm.device(world)), world)
    return everyone.cpu().numpy().swapaxes(0, 1)


def _shares_moving(laps: Sequence[Lap]) -> dict[Any, dict[int | None, float]]:
    """Return the share of this rank's time in each collective that moved bytes, by group and number.

    Only for the parallel axes. The whole world meets just to log or save, which counts as waiting.
    """
    spent: dict[Any, dict[int | None, float]] = {}
    for group in dict.fromkeys(vars(parallel_state.default_groups()).values()):
        if numbers := [number for lap in laps for number in lap.calls.get(group, ())]:
            spent[group] = dict.fromkeys(numbers, 0.0)
    for lap in laps:
        for (_, call), seconds in lap.seconds.items():
            if call and call.number in spent.get(call.group, ()):
                spent[call.group][call.number] += seconds
    minima = {
        group: comm.start_all_reduce(
            torch.tensor(list(own.values()), device=comm.device(group)), group, "min"
        )
        for group, own in spent.items()
    }
    shares = {}
    for group, own in spent.items():
        least = dict(zip(own, minima[group].wait().tolist(), strict=True))
        shares[group] = {number: min(least[number] / (seconds or 1), 1) for number, seconds in own.items()}
    return shares


def as_timers(table: np.ndarray) -> dict[str, list[float]]:
    """Return rows for the table of timers, from seconds [ranks, PHASES, KINDS]."""
    rows = {
        name: table[:, _ROWS[name], WORKING] + table[:, _ROWS[name], MOVING]
        for name in ("router", "dispatch", "experts", "combine")
    }
    rows |= {"waiting-for-ranks": table[..., WAITING].sum(1), "moving-bytes": table[..., MOVING].sum(1)}
    return {name: seconds.tolist() for name, seconds in rows.items() if seconds.any()}
