"""A run's memory and traffic on each pipeline stage, and a rough estimate of its step time."""

from functools import cached_property
from typing import NamedTuple

from megatron.core.pipeline_parallel._choice import could_be_paired, schedule_of
from megatron.core.pipeline_parallel._tables import Schedule
from megatron.core.transformer._costs.cost import Work
from megatron.training._plan import activations, clock, memory, own_code, timing, traffic
from megatron.training._plan.model import Model
from megatron.training._plan.run import Run

_HIDDEN_BY_OVERLAP = 0.5
"""Of what is sent once a step, with --overlap-grad-reduce."""
_ROUNDING = 1e-12


class Stage(NamedTuple):
    """Bytes on the first rank of a pipeline stage."""

    state: memory.State
    activations: int

    @property
    def peak(self) -> int:
        return sum(self.state) + self.activations


class Step(NamedTuple):
    """Seconds of the slowest pipeline stage, by their use. All but the hidden ones add up to the step."""

    computing: float
    exposed_transfer: float
    hidden_transfer: float
    bubble: float
    update: float
    """The rest of the gradients' reduction, and the optimizer."""


class Plan:
    """Works out a run's memory and time.

    `like` is the plan of a run with the same weights on every rank, whose state it borrows.
    """

    def __init__(self, run: Run, like: "Plan | None" = None) -> None:
        self.run, self._model = run, Model(run)
        self.states: list[memory.State] = like.states if like else self._by_stage()
        self._updates: dict[int, int] = like._updates if like else {}
        self._syncs: dict[int, Work] = like._syncs if like else {}
        self._peaks: dict[Schedule, int] = {}

    def _by_stage(self) -> list[memory.State]:
        states = {chunks: memory.state(self.run, chunks) for chunks in set(self.run.stages)}
        return [states[chunks] for chunks in self.run.stages]

    @cached_property
    def _asked_for(self) -> Schedule:
        return schedule_of(self.run.args, self.run.pp, self.run.virtual, self.run.microbatches)

    @cached_property
    def could_overlap_by_default(self) -> bool:
        """Say whether an expert group spans nodes, and passes can be paired although nobody asked."""
        microbatches = timing.shortened(self._asked_for._replace(paired=True)).microbatches
        return self.run.expert_nodes > 1 and could_be_paired(self.run.args, microbatches)

    @cached_property
    def overlaps_by_default(self) -> bool:
        """Say whether passes are paired although nobody asked. The trainer goes by this too."""
        if not self.could_overlap_by_default or own_code.against_pairs(self.run.args):
            return False
        return self._peak(self._asked_for._replace(paired=True)) <= self.run.device.usable_memory

    @cached_property
    def schedule(self) -> Schedule:
        return self._asked_for._replace(paired=True) if self.overlaps_by_default else self._asked_for

    def stage(self, rank: int) -> Stage:
        return self._stage(rank, self._model, self.schedule)

    def stages(self, worst: bool = False) -> list[Stage]:
        model = Model(self.run, worst)
        return [self._stage(rank, model, self.schedule) for rank in range(self.run.pp)]

    def _stage(self, rank: int, model: Model, schedule: Schedule) -> Stage:
        first_alike = self.run.stages.index(self.run.stages[rank])
        if first_alike not in self._updates:
            self._updates[first_alike] = memory.update(self.run, self.run.stages[rank])
        return Stage(self.states[rank], activations.peak(model, schedule, rank, self._updates[first_alike]))

    @cached_property
    def _distinct(self) -> list[int]:
        """List the first rank of each kind of stage.

        Of the stages that hold the same, the first has the most micro-batches under way.
        """
        return [self.run.stages.index(chunks) for chunks in dict.fromkeys(self.run.stages)]

    @property
    def lasting(self) -> int:
        """Count what no micro-batch size or recomputation changes."""
        return max(map(sum, self.states))

    @property
    def peak(self) -> int:
        return self._peak(self.schedule)

    def _peak(self, schedule: Schedule) -> int:
        if schedule not in self._peaks:
            # Later stages keep more weight passes in hand.
            ranks = range(self.run.pp) if schedule.split else self._distinct
            self._peaks[schedule] = max(self._stage(rank, self._model, schedule).peak for rank in ranks)
        return self._peaks[schedule]

    @property
    def fits(self) -> bool:
        return self.peak <= self.run.device.usable_memory

    @property
    def unknown_parts(self) -> list[str]:
        """List the classes that state no cost."""
        chunks = (chunk for stage in self.run.stages for chunk in stage)
        return sorted({name for chunk in chunks for name in self._model.chunk(chunk).unknown})

    def sent(self, rank: int) -> Work:
        return traffic.of_stage(self._model, self.run.stages[rank])

    @cached_property
    def seconds(self) -> float:
        """Estimate a step's time. The slowest stage sets the pace."""
        return timing.seconds(self.schedule, self._slowest[1].durations) + self._update_seconds

    @cached_property
    def rough_seconds(self) -> float:
        """Estimate a step's time more quickly, without playing the schedule."""
        return timing.rough_seconds(self.schedule, self._slowest[1].durations) + self._update_seconds

    @cached_property
    def step(self) -> Step:
        (rank, pace), count = self._slowest, self.run.microbatches
        busy = timing.busy_seconds(self.schedule, rank, pace.durations)
        computing, update = count * pace.computing, self._update_seconds
        exposed = busy - computing
        times = computing, exposed, count * pace.sending - exposed, self.seconds - update - busy, update
        return Step(*(time if time > _ROUNDING * self.seconds else 0.0 for time in times))

    @property
    def bubble(self) -> float:
        """Give the share of the passes' time for which a stage waits, if all stages take equally long."""
        return self.step.bubble / (self.seconds - self.step.update)

    @cached_property
    def _slowest(self) -> tuple[int, timing.Pace]:
        stages = self.run.stages
        paces = {rank: timing.pace(self._model, stages[rank], self.schedule) for rank in self._distinct}
        return max(paces.items(), key=lambda pair: pair[1].durations.steady)

    @cached_property
    def _update_seconds(self) -> float:
        run, times = self.run, []
        for rank in self._distinct:
            if rank not in self._syncs:
                self._syncs[rank] = traffic.after_backward(run, run.stages[rank])
            sending = sum(clock.sending(run, self._syncs[rank]).values())
            if run.args.overlap_grad_reduce:
                sending *= 1 - _HIDDEN_BY_OVERLAP
            touching_the_state = 2 * sum(self.states[rank]) / run.device.memory_rate
            times.append(sending + clock.computing(run, self._syncs[rank]) + touching_the_state)
        return max(times)
