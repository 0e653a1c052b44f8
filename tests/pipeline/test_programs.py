"""Every rank's steps, played on a model of NCCL that shares nothing with the code that wrote them."""

from collections import deque
from itertools import accumulate, product

import pytest

from megatron.core.pipeline_parallel._program import Exchange, Wait, program
from megatron.core.pipeline_parallel._tables import Pair, Pass, Schedule, WeightPass, passes


class Rank:
    """A host that runs steps, and a communicator that works on its oldest batch only."""

    def __init__(self, steps):
        self.steps = deque(steps)
        self.batches = deque()
        """Posted and unfinished: the messages still to send, and the labels still to fill, by peer."""
        self.landed = deque()
        """For each batch not yet waited for, its messages by label."""
        self.inputs, self.outputs, self.computed = {}, {}, {}
        self.weighed = []


def simulate(schedule, programs, blocking):
    """A send ends only when the peer's oldest batch receives it. With `blocking`, the host waits for that."""
    ranks = [Rank(steps) for steps in programs]
    for _ in range(3 * sum(map(len, programs))):
        hosts = [advance(schedule, rank, blocking) for rank in ranks]
        if not any([*hosts, *(transfer(ranks, sender) for sender in range(len(ranks)))]):
            break
    assert not any(rank.steps or rank.batches for rank in ranks), f"deadlock in {schedule}"
    assert not any(rank.landed or rank.inputs or rank.outputs for rank in ranks), "left-overs"
    for rank in ranks:
        backwards = [work[1:] for work in rank.computed if work.is_backward]
        assert rank.weighed == (backwards if schedule.split else [])
    return [list(rank.computed) for rank in ranks]


def advance(schedule, rank, blocking):
    if not rank.steps or (blocking and rank.batches):
        return False
    step = rank.steps[0]
    if isinstance(step, Wait):
        if len(rank.batches) == len(rank.landed):
            return False
        rank.inputs |= rank.landed.popleft()
    elif isinstance(step, Exchange):
        rank.landed.append({})
        messages = {peer: rank.outputs.pop(label) for peer, label in step.sends.items()}
        rank.batches.append((messages, dict(step.receives), rank.landed[-1]))
    elif isinstance(step, WeightPass):
        assert (True, *step) in rank.computed and step not in rank.weighed
        rank.weighed.append(step)
    else:
        if isinstance(step, Pair):
            assert step.forward[1:] != step.backward[1:], "paired with itself"
        for work in passes(step):
            compute(schedule, rank, work)
    rank.steps.popleft()
    return True


def compute(schedule, rank, step):
    """A message is the pass that made it; labels do not travel."""
    is_backward, stage, microbatch = step
    stages, direction = range(schedule.ranks * schedule.chunks), -1 if is_backward else 1
    if stage - direction in stages:
        assert rank.inputs.pop(step, None) == (is_backward, stage - direction, microbatch), "wrong input"
    if stage + direction in stages:
        rank.outputs[is_backward, stage + direction, microbatch] = step
    assert step not in rank.computed
    assert not is_backward or (False, stage, microbatch) in rank.computed
    rank.computed[step] = None


def transfer(ranks, sender):
    if not ranks[sender].batches:
        return False
    messages, labels, _ = ranks[sender].batches[0]
    if not messages and not labels:
        return ranks[sender].batches.popleft()
    for peer in messages:
        if ranks[peer].batches and sender in ranks[peer].batches[0][1]:
            _, wanted, landed = ranks[peer].batches[0]
            landed[wanted.pop(sender)] = messages.pop(peer)
            return True
    return False


def programs_of(schedule):
    return [program(schedule, rank) for rank in range(schedule.ranks)]


def check(schedule):
    ranks, chunks, microbatches, forward_only, paired, _ = schedule
    for blocking in False, True:
        computed = simulate(schedule, programs_of(schedule), blocking)
    for rank, works in enumerate(computed):
        order = {}
        for is_backward, stage, microbatch in works:
            order.setdefault((is_backward, stage), []).append(microbatch)
        # In order, since each chunk reads its own data iterator and synchronises on its last backward.
        kinds = product([False] if forward_only else [False, True], range(rank, ranks * chunks, ranks))
        assert order == {kind: list(range(microbatches)) for kind in kinds}
        if not forward_only:
            held = max(accumulate(-1 if work.is_backward else 1 for work in works))
            bound = 2 * (ranks - rank - 1) + (chunks - 1) * ranks + 1
            if chunks == 1 and not paired:
                bound = ranks - rank
            is_full = microbatches >= 2 * ranks and not paired
            assert held == bound if is_full else held <= bound + paired


@pytest.mark.parametrize("ranks", range(1, 9))
def test_no_schedule_deadlocks_or_mixes_up_its_messages(ranks):
    chunk_counts = range(1, 5) if ranks > 1 else [1]
    for chunks, microbatches, forward_only in product(chunk_counts, range(1, 2 * ranks + 2), [False, True]):
        check(Schedule(ranks, chunks, microbatches, forward_only))


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5, pytest.param(8, marks=pytest.mark.more)])
def test_nor_do_paired_and_split_passes(ranks):
    chunk_counts = range(1, 4) if ranks > 1 else [1]
    kinds = (True, False), (False, True), (True, True)
    for chunks, microbatches, (paired, split) in product(chunk_counts, range(1, 2 * ranks + 3), kinds):
        check(Schedule(ranks, chunks, microbatches, paired=paired, split=split))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 5, 12, 16])
def test_nor_does_a_large_one(ranks):
    for chunks, microbatches in product(
        [1, 2, 4, 7], [1, ranks - 1, ranks + 1, 2 * ranks, 3 * ranks + 2, 101]
    ):
        check(Schedule(ranks, chunks, microbatches))
        check(Schedule(ranks, chunks, microbatches, forward_only=True))
        check(Schedule(ranks, chunks, microbatches, paired=True, split=True))


def test_the_simulator_finds_sends_that_block_each_other():
    """Sending before receiving, as two operations, works only if sends are buffered."""

    def unbatched(steps):
        for step in steps:
            if isinstance(step, Exchange):
                yield from (Exchange(step.sends, {}), Exchange({}, step.receives))
            else:
                yield from [step] * (2 if isinstance(step, Wait) else 1)

    schedule = Schedule(2, 1, 4)
    with pytest.raises(AssertionError, match="deadlock"):
        simulate(schedule, [list(unbatched(steps)) for steps in programs_of(schedule)], blocking=False)


def test_the_simulator_finds_messages_that_are_swapped():
    schedule = Schedule(2, 2, 4)
    first, second = programs_of(schedule)
    swap = {Pass(False, 1, 0): Pass(False, 1, 1), Pass(False, 1, 1): Pass(False, 1, 0)}
    second = [
        Exchange(step.sends, {peer: swap.get(label, label) for peer, label in step.receives.items()})
        if isinstance(step, Exchange)
        else step
        for step in second
    ]
    with pytest.raises(AssertionError, match="wrong input"):
        simulate(schedule, [first, second], blocking=False)


def duration(action, split):
    """Forward takes 1. Backward takes 2, of which a weight pass has half."""
    if isinstance(action, WeightPass):
        return 1
    return sum(2 if work.is_backward and not split else 1 for work in passes(action))


def makespan(programs, split=False):
    """A batch ends once it and its peers' have reached the communicator."""
    clocks, posted = [0] * len(programs), {}
    remaining = [deque(steps) for steps in programs]
    waiting = [deque(step for step in steps if isinstance(step, Exchange)) for steps in programs]
    ended = [[0] for _ in programs]
    started = [deque() for _ in programs]
    for _ in range(sum(map(len, programs))):
        for rank, steps in enumerate(remaining):
            if steps and isinstance(steps[0], Pass | Pair | WeightPass):
                clocks[rank] += duration(steps.popleft(), split)
            elif steps and isinstance(steps[0], Exchange):
                started[rank].append(clocks[rank])
                steps.popleft()
            elif steps and len(ended[rank]) > 1:
                ended[rank].pop(0)
                clocks[rank] = max(clocks[rank], ended[rank][0])
                steps.popleft()
            if started[rank]:
                sends, receives = waiting[rank][0]
                ends = [(label, True) for label in sends.values()]
                ends += [(label, False) for label in receives.values()]
                posted |= dict.fromkeys(ends, max(started[rank][0], ended[rank][-1]))
                if all((label, not side) in posted for label, side in ends):
                    ended[rank].append(
                        max(posted[label, side] for label, _ in ends for side in (False, True))
                    )
                    started[rank].popleft()
                    waiting[rank].popleft()
    assert not any(remaining)
    return max(clocks)


@pytest.mark.parametrize(("ranks", "chunks"), list(product([2, 3, 4, 8], [1, 2, 4])))
def test_the_exchanges_add_nothing_to_the_bubble(ranks, chunks):
    microbatches = 4 * ranks
    programs = programs_of(Schedule(ranks, chunks, microbatches))
    assert makespan(programs) == 3 * (microbatches * chunks + ranks - 1)


def in_flight(schedule, rank):
    """Count the micro-batches that a rank holds during each pass. One that awaits its weight pass counts."""
    held = 0
    for action in schedule.table(rank):
        if isinstance(action, WeightPass):
            yield held
            held -= 1
            continue
        for work in passes(action):
            if not work.is_backward:
                held += 1
            yield held
            if work.is_backward and not schedule.split:
                held -= 1


def most_in_flight(schedule):
    return max(held for rank in range(schedule.ranks) for held in in_flight(schedule, rank))


@pytest.mark.parametrize(("ranks", "chunks"), list(product([2, 3, 4, 8], [1, 2, 4])))
def test_zero_bubble_has_a_third_of_the_idle_time_at_the_same_peak(ranks, chunks):
    plain = Schedule(ranks, chunks, 4 * ranks)
    split, busy = plain._replace(split=True), 3 * plain.microbatches * chunks
    idle = makespan(programs_of(split), split=True) - busy
    assert 3 * idle == makespan(programs_of(plain)) - busy
    assert split.makespan(lambda action: duration(action, True)) == busy + idle
    assert most_in_flight(split) == most_in_flight(plain)


@pytest.mark.parametrize(("ranks", "chunks"), [(1, 1), *product([2, 3, 4, 8], [1, 2, 4])])
def test_pairs_add_nothing_to_the_bubble_and_leave_only_the_ends_alone(ranks, chunks):
    paired = Schedule(ranks, chunks, 4 * ranks, paired=True)
    assert makespan(programs_of(paired)) == 3 * (paired.microbatches * chunks + ranks - 1)
    assert paired.makespan(lambda action: duration(action, False)) == makespan(programs_of(paired))
    alone = [action for action in paired.table(0) if isinstance(action, Pass)]
    assert len(alone) == 2 * most_in_flight(paired) == 2 * ((chunks + 1) * ranks - 1)
