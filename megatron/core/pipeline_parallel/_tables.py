"""The order in which each pipeline rank computes. Stage j runs on rank j % PP, as its chunk j // PP."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias


class Pass(NamedTuple):
    """One micro-batch through one stage, in one direction."""

    is_backward: bool
    stage: int
    microbatch: int


class Pair(NamedTuple):
    """Two passes that take turns, each computing behind the other's transfers to and from the experts."""

    backward: Pass
    forward: Pass


class WeightPass(NamedTuple):
    """The weights' gradients, which the backward pass of a split schedule has left out."""

    stage: int
    microbatch: int


Action: TypeAlias = Pass | Pair | WeightPass


def passes(action: Action) -> tuple[Pass, ...]:
    """List the forward and backward passes in an action. Only they take an input and give a result."""
    if isinstance(action, Pair):
        return action.backward, action.forward
    return (action,) if isinstance(action, Pass) else ()


class Schedule(NamedTuple):
    """One rank makes no pipeline, one chunk on each rank 1F1B, and more chunks the interleaved schedule."""

    ranks: int
    chunks: int
    microbatches: int
    forward_only: bool = False
    paired: bool = False
    """A backward pass runs beside a later forward pass."""
    split: bool = False
    """The weights' gradients wait for the pipeline's gaps, as in ZB-H1 (arXiv 2401.10241)."""

    @property
    def last_stage(self) -> int:
        return self.ranks * self.chunks - 1

    def table(self, rank: int) -> Iterator[Action]:
        """List the rank's actions.

        If backward is split, rank r keeps r weight passes in hand. Its last input gradient is then out that
        much sooner, and it works them off while the ranks before it finish.
        """
        in_hand: deque[WeightPass] = deque()
        for action in self._alternating(rank):
            yield action
            if self.split:
                in_hand += (WeightPass(w.stage, w.microbatch) for w in passes(action) if w.is_backward)
                if len(in_hand) > rank:
                    yield in_hand.popleft()
        yield from in_hand

    def _alternating(self, rank: int) -> Iterator[Pass | Pair]:
        """Run ahead far enough to keep the later stages busy, then alternate forward and backward.

        Micro-batches go through a chunk in groups of PP. A short last group keeps the places it would have
        had in a full one, since closing the gaps can deadlock.
        """
        ranks, chunks, lead = self.ranks, self.chunks, self._lead(rank)
        slots = [
            (chunk, start + offset)
            for start in range(0, self.microbatches, ranks)
            for chunk in range(chunks)
            for offset in range(ranks)
        ]
        for index in range(len(slots) + lead):
            forward = backward = None
            if index < len(slots):
                chunk, microbatch = slots[index]
                if microbatch < self.microbatches:
                    forward = Pass(is_backward=False, stage=chunk * ranks + rank, microbatch=microbatch)
            if index >= lead and not self.forward_only:
                chunk, microbatch = slots[index - lead]
                if microbatch < self.microbatches:
                    mirrored = chunks - 1 - chunk
                    backward = Pass(is_backward=True, stage=mirrored * ranks + rank, microbatch=microbatch)
            if self.paired and forward and backward:
                yield Pair(backward, forward)
            else:
                yield from filter(None, (forward, backward))

    def _lead(self, rank: int) -> int:
        """Count the forward passes before the alternation begins.

        A pair takes both inputs at its start and gives both results at its end. So a micro-batch needs two
        pairs' time for each later rank, and cannot be paired with itself.
        """
        later = self.ranks - rank - 1
        if self.chunks == 1 and not self.paired:
            return later
        lead = 2 * later + (self.chunks - 1) * self.ranks
        return lead + 1 if self.paired else lead

    def consumer(self, producer: Pass) -> Pass | None:
        """Return the pass on a neighbouring stage that takes the result of `producer`."""
        stage = producer.stage + (-1 if producer.is_backward else 1)
        if not 0 <= stage <= self.last_stage:
            return None
        return Pass(producer.is_backward, stage, producer.microbatch)

    def source(self, consumer: Pass) -> int | None:
        """Return the stage that sends `consumer` its input."""
        stage = consumer.stage + (1 if consumer.is_backward else -1)
        return stage if 0 <= stage <= self.last_stage else None

    def makespan(self, seconds: Callable[[Action], float]) -> float:
        """Return how long the slowest rank takes, if each action starts as soon as it has its inputs."""
        tables = [deque(self.table(rank)) for rank in range(self.ranks)]
        clocks = [0.0] * self.ranks
        ready_at: dict[Pass | None, float] = {}
        for _ in range(sum(map(len, tables))):
            for rank, table in enumerate(tables):
                if not table:
                    continue
                needs = [work for work in passes(table[0]) if self.source(work) is not None]
                if all(work in ready_at for work in needs):
                    action = table.popleft()
                    start = max([clocks[rank], *(ready_at.pop(work) for work in needs)])
                    clocks[rank] = start + seconds(action)
                    ready_at |= {self.consumer(work): clocks[rank] for work in passes(action)}
            if not any(tables):
                return max(clocks)
        raise AssertionError(f"The tables of {self} wait for each other.")
