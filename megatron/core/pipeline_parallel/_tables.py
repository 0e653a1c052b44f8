"""The order in which each pipeline rank computes. Stage j runs on rank j % PP, as its chunk j // PP."""

from collections.abc import Iterator
from typing import NamedTuple


class Pass(NamedTuple):
    """One micro-batch through one stage, in one direction."""

    is_backward: bool
    stage: int
    microbatch: int


class Schedule(NamedTuple):
    """One rank makes no pipeline, one chunk on each rank 1F1B, and more chunks the interleaved schedule."""

    ranks: int
    chunks: int
    microbatches: int
    forward_only: bool = False

    @property
    def last_stage(self) -> int:
        return self.ranks * self.chunks - 1

    def table(self, rank: int) -> Iterator[Pass]:
        """Run ahead far enough to keep the later stages busy, then alternate forward and backward.

        Micro-batches go through a chunk in groups of PP. A short last group keeps the places it would have
        had in a full one, since closing the gaps can deadlock.
        """
        ranks, chunks = self.ranks, self.chunks
        later = ranks - rank - 1
        lead = later if chunks == 1 else 2 * later + (chunks - 1) * ranks
        slots = [
            (chunk, start + offset)
            for start in range(0, self.microbatches, ranks)
            for chunk in range(chunks)
            for offset in range(ranks)
        ]
        for index in range(len(slots) + lead):
            if index < len(slots):
                chunk, microbatch = slots[index]
                if microbatch < self.microbatches:
                    yield Pass(is_backward=False, stage=chunk * ranks + rank, microbatch=microbatch)
            if index >= lead and not self.forward_only:
                chunk, microbatch = slots[index - lead]
                if microbatch < self.microbatches:
                    mirrored = chunks - 1 - chunk
                    yield Pass(is_backward=True, stage=mirrored * ranks + rank, microbatch=microbatch)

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
