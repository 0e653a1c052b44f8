"""The time of a step: what a micro-batch takes, which transfers run behind it, and the pipeline's gaps."""

from functools import lru_cache
from typing import NamedTuple

from megatron.core.pipeline_parallel._choice import delays_weight_gradients
from megatron.core.pipeline_parallel._tables import Action, Pair, Schedule, WeightPass
from megatron.core.transformer._costs.cost import EXPERTS, WEIGHT_PASS, Work, part_of, total
from megatron.training._plan import clock
from megatron.training._plan.model import Model
from megatron.training._plan.run import Chunk, Run

_TO_THE_EXPERTS = ("tp_ep", "ep_across_nodes")
"""The groups whose transfers a paired pass can hide."""
_PREFETCHED = ("dp_cp", "expt_dp")
"""In a pass they carry sharded weights and their gradients, a layer away from the one that computes."""


class Durations(NamedTuple):
    """Of the actions in a schedule's table."""

    forward: float
    backward: float
    pair: float
    weights: float

    def of(self, action: Action) -> float:
        if isinstance(action, Pair):
            return self.pair
        if isinstance(action, WeightPass):
            return self.weights
        return self.backward if action.is_backward else self.forward

    @property
    def steady(self) -> float:
        """Return what each further micro-batch adds."""
        return self.pair + self.weights

    @property
    def saved(self) -> float:
        """Return the seconds that each pair saves."""
        return self.forward + self.backward - self.pair


class Pace(NamedTuple):
    """Seconds of one micro-batch in all chunks of a pipeline rank."""

    durations: Durations
    computing: float
    sending: float
    """Hidden or not."""


class _Pass(NamedTuple):
    """Seconds of one direction."""

    computing: float
    sending: float
    expert_traffic: float
    """Half goes to the experts, and half comes back."""
    pieces: tuple[float, float]
    """What computes between those transfers: the experts, and the rest of the layers."""
    own_cover: tuple[float, float]
    """What the pass itself computes during each."""
    other_exposed: float

    @property
    def hidden_alone(self) -> float:
        return _hidden(self.expert_traffic, self.own_cover)

    def seconds(self, hidden: float) -> float:
        """Return the time of the pass. Transfers that are hidden still take their turns on the link."""
        return max(self.computing + self.other_exposed + self.expert_traffic - hidden, self.sending)


def pace(model: Model, chunks: tuple[Chunk, ...], schedule: Schedule) -> Pace:
    run, costs = model.run, [model.chunk(chunk) for chunk in chunks]
    layers, depth = [model.layers(chunk) for chunk in chunks], sum(len(chunk.layers) for chunk in chunks)
    forwards = total(*(cost.forward for cost in costs), *(cost.tail for cost in costs))
    backwards = total(*(cost.backward for cost in costs))
    weights = clock.computing(run, part_of(backwards, WEIGHT_PASS))
    put_off = weights if schedule.split else 0
    delayed = weights if delays_weight_gradients(run.args) else 0

    forward = _pass(run, forwards, total(*(cost.forward for cost in layers)), depth)
    backward = _pass(run, backwards, total(*(cost.backward for cost in layers)), depth, put_off, delayed)
    alone = forward.seconds(forward.hidden_alone), backward.seconds(backward.hidden_alone)
    pair = min(_paired(forward, backward), sum(alone)) if schedule.paired else sum(alone)
    computing = forward.computing + backward.computing + put_off
    return Pace(Durations(*alone, pair, put_off), computing, forward.sending + backward.sending)


def _pass(run: Run, work: Work, of_layers: Work, depth: int, put_off: float = 0, delayed: float = 0) -> _Pass:
    """Time one direction.

    Of its weights' gradients, `put_off` seconds leave the pass and `delayed` run behind its transfers.
    """

    def marked(mark: str) -> float:
        return clock.computing(run, part_of(work, mark))

    computing, sending = clock.computing(run, work) - put_off, clock.sending(run, work)
    expert_traffic = sum(clock.hideable(run, work, group) for group in _TO_THE_EXPERTS)
    prefetched = sum(sending.get(group, 0) for group in _PREFETCHED)
    hidden = min(prefetched * (1 - 1 / max(depth, 1)), computing) + min(sending.get("cp", 0), marked("cp"))
    layers, experts = clock.computing(run, of_layers), marked(EXPERTS)
    in_place = 1 - (put_off + delayed) / layers if layers else 0
    return _Pass(
        computing,
        sum(sending.values()),
        expert_traffic,
        pieces=(experts * in_place, (layers - experts) * in_place),
        own_cover=(sum(map(marked, _TO_THE_EXPERTS)) + delayed / 2, delayed / 2),
        other_exposed=sum(sending.values()) - expert_traffic - hidden,
    )


def _paired(forward: _Pass, backward: _Pass) -> float:
    """Time a pair of passes.

    Each transfer runs behind one piece of the other pass. The pass with more of them ends alone.
    """
    common = min(forward.expert_traffic, backward.expert_traffic)
    hidden = 0.0
    for sender, other in ((forward, backward), (backward, forward)):
        if common:
            share, own_share = common / other.expert_traffic, common / sender.expert_traffic
            first, second = (share * piece for piece in other.pieces)
            hidden += max(_hidden(common, (first, second)), own_share * sender.hidden_alone)
            hidden += (1 - own_share) * sender.hidden_alone
    return max(forward.seconds(0) + backward.seconds(0) - hidden, forward.sending + backward.sending)


def _hidden(traffic: float, covers: tuple[float, float]) -> float:
    return sum(min(traffic / 2, cover) for cover in covers)


def rough_seconds(schedule: Schedule, durations: Durations) -> float:
    """Return the time of all passes with the bubble of 1F1B. It is exact for that, or without a pipeline."""
    filling = (schedule.ranks - 1) / schedule.chunks * (durations.steady + durations.saved)
    return schedule.microbatches * durations.steady + durations.saved + filling


def seconds(schedule: Schedule, durations: Durations) -> float:
    """Return the time of all passes, if every rank is as slow as this one."""
    if schedule.ranks == 1 or not (schedule.paired or schedule.split):
        return rough_seconds(schedule, durations)
    short = shortened(schedule)
    played = short.makespan(durations.of) / schedule.chunks
    return played + (schedule.microbatches - short.microbatches) * durations.steady


def busy_seconds(schedule: Schedule, rank: int, durations: Durations) -> float:
    """Return the time that the rank spends in its passes."""
    unpaired = _unpaired(shortened(schedule), rank) / schedule.chunks
    return schedule.microbatches * durations.steady + unpaired * durations.saved


@lru_cache(maxsize=4096)
def _unpaired(schedule: Schedule, rank: int) -> int:
    pairs = sum(isinstance(action, Pair) for action in schedule.table(rank))
    return schedule.microbatches * schedule.chunks - pairs


def shortened(schedule: Schedule) -> Schedule:
    """Leave out rounds of the steady state, which add neither idle time nor memory."""
    enough = 4 * schedule.ranks + schedule.microbatches % schedule.ranks
    return schedule._replace(microbatches=min(schedule.microbatches, enough))
