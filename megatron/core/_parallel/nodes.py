"""Which ranks share a node, and so have a fast link between them."""

import os
import socket
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from megatron.core._parallel import comm

Partition = Sequence[Sequence[int]]


class Spread(NamedTuple):
    """How a group lies on the nodes: its first `ranks_per_node` ranks on one, the next on another."""

    nodes: int
    ranks_per_node: int


@dataclass(frozen=True)
class Nodes:
    of_rank: tuple[int, ...]
    """For each rank of the world. Nodes are numbered in the order of their first ranks."""

    @classmethod
    def of_this_run(cls) -> "Nodes":
        """Ask every rank who launched it. All ranks call it, and it uses no GPU."""
        return cls(_numbered(comm.all_gather_lines(_launcher(), comm.world())))

    @classmethod
    def of_size(cls, world: int, node_size: int) -> "Nodes":
        """Fill nodes of `node_size` ranks in order, for a run that is only planned."""
        return cls(tuple(rank // node_size for rank in range(world)))

    def of_members(self, ranks: Sequence[int]) -> tuple[int, ...]:
        """Give the node of each of a group's `ranks`, numbered from 0 within that group."""
        return _numbered(self.of_rank[rank] for rank in ranks)

    def spanned_by(self, partition: Partition) -> int:
        """Count the nodes of the group that has the most."""
        return max(len({self.of_rank[rank] for rank in ranks}) for ranks in partition)

    def spread_of(self, partition: Partition) -> Spread | None:
        """Say how all these groups lie, or None unless every node has equally many consecutive ranks."""
        spreads = set()
        for ranks in partition:
            nodes = self.of_members(ranks)
            spreads |= {Spread(max(nodes) + 1, len(list(run))) for _, run in groupby(nodes)}
        spread = spreads.pop()
        is_even = not spreads and spread.nodes * spread.ranks_per_node == len(partition[0])
        return spread if is_even else None


def _launcher() -> str:
    """Name this rank's node. Several torchrun agents on one machine are several nodes."""
    if agent := os.environ.get("GROUP_RANK"):
        return f"agent {agent}"
    if ranks := int(os.environ.get("LOCAL_WORLD_SIZE") or 0):
        return f"agent {comm.rank(comm.world()) // ranks}"
    return f"host {socket.gethostname()}"


def _numbered(names: Iterable[Hashable]) -> tuple[int, ...]:
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(name, len(numbers)) for name in names)


def hops(partition: Partition, spread: Spread) -> tuple[list[list[int]], list[list[int]]]:
    """Cut each group into those with one rank of every node, and those with the ranks of one node."""
    size = spread.ranks_per_node
    across = [list(ranks[place::size]) for ranks in partition for place in range(size)]
    within = [list(ranks[at : at + size]) for ranks in partition for at in range(0, len(ranks), size)]
    return across, within
