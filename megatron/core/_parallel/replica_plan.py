"""Which experts are copied to which ranks, and which of an expert's tokens go to each copy.

It is arithmetic on the host. The copies follow from whole numbers alone, so all ranks reach the same ones.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

POSITIONS = 256
"""An expert's tokens are shared out by their place in the micro-batch, modulo this."""
_STRIDE = 159
"""Near POSITIONS over the golden ratio, so that any run of places is shared out in about the same parts."""
_PLACES_BETWEEN_SENDERS = 97
_TOLERATED_PARTS = 25
"""A rank may be above the mean by one such part. Chance does as much, and a copy also slows each pass."""


class Copy(NamedTuple):
    holder: int
    expert: int
    tokens: int
    """Of the counts that the plan was made from, those that it would have taken."""


def choose_copies(loads: Sequence[int], ranks: int, slots: int, price: int) -> list[Copy]:
    """Level the ranks, which own equal runs of the experts with these `loads`, and have `slots` for copies.

    Again and again, the busiest rank's busiest expert fills the idlest rank up to the mean. A step lasts as
    long as its busiest rank works, and copies take as long as `price` tokens for each that one rank sends or
    receives. The plan ends at the copy that makes the sum of the two least.
    """
    local, left = len(loads) // ranks, list(loads)
    work = [sum(loads[rank * local : (rank + 1) * local]) for rank in range(ranks)]
    mean = -(-sum(work) // ranks)
    tolerated = mean // _TOLERATED_PARTS
    sent, held = [0] * ranks, [set[int]() for _ in range(ranks)]
    copies: list[Copy] = []
    least_time, best = max(work), 0
    for _ in range(ranks * slots):
        owner = max(range(ranks), key=work.__getitem__)
        expert = max(range(owner * local, (owner + 1) * local), key=left.__getitem__)
        free = [rank for rank in range(ranks) if len(held[rank]) < slots and expert not in held[rank]]
        if work[owner] <= mean + tolerated or not free:
            break
        holder = min(free, key=work.__getitem__)
        room = mean - work[holder]
        tokens = min(left[expert], room if room > tolerated else (work[owner] - work[holder]) // 2)
        if tokens <= 0:
            break
        copies.append(Copy(holder, expert, tokens))
        left[expert] -= tokens
        work[owner] -= tokens
        work[holder] += tokens
        sent[owner] += 1
        held[holder].add(expert)
        time = max(work) + price * max(*sent, *map(len, held))
        if time < least_time:
            least_time, best = time, len(copies)
    return sorted(copies[:best])


@dataclass(frozen=True)
class Plan:
    """Each rank numbers its own experts and then its slots, and the ranks' numbers follow each other."""

    loads: Sequence[int]
    ranks: int
    slots: int
    copies: Sequence[Copy]
    """Sorted. A rank's copies fill its slots in this order."""

    @property
    def local(self) -> int:
        return len(self.loads) // self.ranks

    def lent_by(self, owner: int) -> tuple[list[int], list[int]]:
        """List which of its own experts a rank sends, in order, and how many of them go to each rank."""
        lent = [copy for copy in self.copies if copy.expert // self.local == owner]
        return [copy.expert % self.local for copy in lent], self._by_rank([copy.holder for copy in lent])

    def borrowed_by(self, holder: int) -> list[int]:
        """Count the copies that a rank gets from each rank."""
        return self._by_rank([copy.expert // self.local for copy in self.copies if copy.holder == holder])

    def destinations(self, sender: int, nodes: Sequence[int]) -> np.ndarray:
        """Number where the sender's tokens go, as [experts + 1, POSITIONS]. The last row is -1, for nowhere.

        `nodes` has the node of each rank.
        """
        experts, width = np.arange(len(self.loads)), self.local + self.slots
        homes = np.append(experts + experts // self.local * self.slots, -1)
        table = np.repeat(homes[:, None], POSITIONS, axis=1)
        turns = (np.arange(POSITIONS) + sender * _PLACES_BETWEEN_SENDERS) * _STRIDE % POSITIONS
        for expert, takers in self._takers().items():
            numbers, tokens = np.array([*takers]), np.array([*takers.values()], dtype=np.float64)
            shares = _shares(tokens, np.asarray(nodes)[numbers // width], nodes, nodes[sender])
            ends = np.rint(shares.cumsum() / shares.sum() * POSITIONS)
            table[expert] = numbers[np.searchsorted(ends, turns, side="right")]
        return table

    def _takers(self) -> dict[int, dict[int, int]]:
        """For each copied expert, give the tokens of the original and of each copy, by their numbers."""
        takers: dict[int, dict[int, int]] = {}
        filled = Counter[int]()
        for holder, expert, tokens in self.copies:
            home = expert + expert // self.local * self.slots
            of_expert = takers.setdefault(expert, {home: self.loads[expert]})
            of_expert[home] -= tokens
            of_expert[holder * (self.local + self.slots) + self.local + filled[holder]] = tokens
            filled[holder] += 1
        return takers

    def _by_rank(self, ranks: list[int]) -> list[int]:
        return [ranks.count(rank) for rank in range(self.ranks)]


def _shares(wanted: np.ndarray, taker_nodes: np.ndarray, nodes: Sequence[int], node: int) -> np.ndarray:
    """Say how many of one node's tokens go to each taker, if all ranks send equally many.

    Every node first serves its own takers. What it has left goes to those that their nodes could not fill.
    """
    supply = np.bincount(nodes) * wanted.sum() / len(nodes)
    demand = np.bincount(taker_nodes, wanted, minlength=len(supply))
    nearby = wanted * np.minimum(supply / demand.clip(min=1), 1)[taker_nodes]
    unfilled = wanted - nearby
    shares = np.where(taker_nodes == node, nearby, 0)
    if unfilled.any():
        shares += unfilled / unfilled.sum() * max(supply[node] - demand[node], 0)
    return shares
