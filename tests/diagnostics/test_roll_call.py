"""The ranks' roll call, a tick at a time, on thousands of ranks in one process."""

import torch.distributed as dist

from megatron.training._monitor.roll_call import RollCall, State
from megatron.training._monitor.watchdog import verdict


class CountingStore:
    def __init__(self):
        self.store, self.keys_read, self.bytes_read = dist.HashStore(), 0, 0
        self.set = self.store.set

    def _count(self, values):
        self.keys_read += len(values)
        self.bytes_read += sum(map(len, values))
        return values

    def get(self, key):
        return self._count([self.store.get(key)])[0]

    def multi_get(self, keys):
        return self._count(self.store.multi_get(keys))

    def compare_set(self, *arguments):
        return self._count([self.store.compare_set(*arguments)])[0]


class Job:
    def __init__(self, ranks, where=lambda rank: "waiting"):
        self.store, self.where, self.beat = CountingStore(), where, 0
        self.ranks = [RollCall(self.store, rank, ranks, verdict) for rank in range(ranks)]

    def ask(self, stops_at):
        """Every rank asks. `stops_at` has the tick from which a rank does nothing. The answers by rank."""
        questions, answers = {rank: side.ask() for rank, side in enumerate(self.ranks)}, {}
        for tick in range(100):
            self.beat += 1
            living = [rank for rank in questions if tick < stops_at.get(rank, 100)]
            for rank in living:
                self.ranks[rank].post(State(self.beat, 5, self.where(rank), waits=True))
            for rank in living:
                try:
                    if rank not in answers:
                        next(questions[rank])
                except StopIteration as done:
                    answers[rank] = done.value
            if all(rank in answers for rank in living):
                return answers
        raise AssertionError("the roll call did not end")


def test_what_the_store_serves_grows_linearly_with_the_ranks():
    """In the worst case: a rank is silent, so that all readings are made, and no two are in one place."""
    small, large = (Job(ranks, lambda rank: f"in place {rank}") for ranks in (1024, 4096))
    for job in small, large:
        answers = job.ask({700: 0})
        assert len(answers) == len(job.ranks) - 1
        [answer] = set(answers.values())
        assert answer.verdict.startswith("rank 700 does not answer")
    assert large.store.keys_read <= 16 * 4096
    assert large.store.bytes_read <= 4.2 * small.store.bytes_read


def test_another_rank_takes_over_from_each_reader_that_stops():
    job = Job(64)
    answers = job.ask({0: 1, 1: 13})  # Each just after it has begun to read.
    assert sorted(answers) == list(range(2, 64))
    [answer] = set(answers.values())
    assert answer.verdict.startswith("rank 0, rank 1 does not answer") and answer.first_running == 2


def test_a_later_roll_call_does_not_get_the_earlier_answer():
    job = Job(8)
    assert not any(answer.some_are_silent for answer in job.ask({}).values())
    assert all(answer.some_are_silent for answer in job.ask({0: 0}).values())
