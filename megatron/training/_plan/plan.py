"""A run's memory and traffic on each pipeline stage, and a rough estimate of its step time."""

from functools import cached_property
from typing import NamedTuple

from megatron.core.transformer._costs.cost import CALLS, FLOPS, MOVED, Work
from megatron.training._plan import activations, memory, traffic
from megatron.training._plan.model import Model
from megatron.training._plan.run import Run

_GEMM_EFFICIENCY, _LINK_EFFICIENCY = 0.65, 0.7
_SECONDS_PER_LAUNCH, _SECONDS_PER_MESSAGE = 10e-6, 20e-6
_HIDDEN_BY_OVERLAP = 0.5


class Stage(NamedTuple):
    """Bytes on the first rank of a pipeline stage."""

    state: memory.State
    activations: int

    @property
    def peak(self) -> int:
        return sum(self.state) + self.activations


class Plan:
    """`like` is the plan of a run with the same weights on every rank, whose state it borrows."""

    def __init__(self, run: Run, like: "Plan | None" = None) -> None:
        self.run, self._model = run, Model(run)
        self.states: list[memory.State] = like.states if like else self._by_stage()
        self._updates: dict[int, int] = like._updates if like else {}
        self._syncs: dict[int, Work] = like._syncs if like else {}

    def _by_stage(self) -> list[memory.State]:
        states = {chunks: memory.state(self.run, chunks) for chunks in set(self.run.stages)}
        return [states[chunks] for chunks in self.run.stages]

    def stage(self, rank: int, model: Model | None = None) -> Stage:
        if rank not in self._updates:
            self._updates[rank] = memory.update(self.run, self.run.stages[rank])
        return Stage(self.states[rank], activations.peak(model or self._model, rank, self._updates[rank]))

    def stages(self, worst: bool = False) -> list[Stage]:
        model = Model(self.run, worst)
        return [self.stage(rank, model) for rank in range(self.run.pp)]

    @cached_property
    def _distinct(self) -> list[int]:
        """Of the stages that hold the same, the first has the most micro-batches under way."""
        return [self.run.stages.index(chunks) for chunks in dict.fromkeys(self.run.stages)]

    @property
    def lasting(self) -> int:
        """What no micro-batch size or recomputation changes."""
        return max(map(sum, self.states))

    @cached_property
    def peak(self) -> int:
        return max(self.stage(rank).peak for rank in self._distinct)

    @property
    def fits(self) -> bool:
        return self.peak <= self.run.device.usable_memory

    @property
    def bubble(self) -> float:
        """The share of a step for which a stage waits for the others, if all take equally long."""
        run = self.run
        return (run.pp - 1) / (run.virtual * run.microbatches + run.pp - 1)

    @property
    def unknown_parts(self) -> list[str]:
        """List the classes that state no cost."""
        chunks = (chunk for stage in self.run.stages for chunk in stage)
        return sorted({name for chunk in chunks for name in self._model.chunk(chunk).unknown})

    def sent(self, rank: int) -> Work:
        return traffic.of_stage(self._model, self.run.stages[rank])

    @cached_property
    def seconds(self) -> float:
        """Only good for ranking: the slowest stage sets the pace, and no kernel overlaps another."""
        run, passes, syncs = self.run, [], []
        for rank in self._distinct:
            work = traffic.per_microbatch(self._model, run.stages[rank])
            passes.append(self._computing(work) + self._sending(work))
            if rank not in self._syncs:
                self._syncs[rank] = traffic.after_backward(run, run.stages[rank])
            sync = self._sending(self._syncs[rank]) * (1 - _HIDDEN_BY_OVERLAP * run.args.overlap_grad_reduce)
            updating = (
                self._computing(self._syncs[rank]) + 2 * sum(self.states[rank]) / run.device.memory_rate
            )
            syncs.append(sync + updating)
        return max(passes) * run.microbatches / (1 - self.bubble) + max(syncs)

    def _computing(self, work: Work) -> float:
        run, device = self.run, self.run.device
        rate = (device.flops_16_bit if run.width == 2 else device.flops_32_bit) * _GEMM_EFFICIENCY
        busy = work.get(FLOPS, 0) / rate + work.get(MOVED, 0) / device.memory_rate
        return max(busy, work.get(CALLS, 0) * _SECONDS_PER_LAUNCH)

    def _sending(self, work: Work) -> float:
        return sum(
            load.bytes / (self._link_rate(axis) * _LINK_EFFICIENCY) + load.messages * _SECONDS_PER_MESSAGE
            for axis, load in traffic.by_axis(self.run, work).items()
        )

    def _link_rate(self, axis: str) -> float:
        """In the default order of ranks. A ring leaves a node through the adapters of all its ranks there."""
        run, device = self.run, self.run.device
        tp, groups = run.tp, run.groups
        stride = {"cp": tp, "dp_cp": tp, "expt_dp": groups["tp_ep"], "pp": groups["tp_dp_cp"]}.get(axis, 1)
        if stride * groups[axis] <= device.node_size:
            return device.node_rate
        is_ring = axis != "pp" and (axis != "tp_ep" or run.args.moe_token_dispatcher_type == "allgather")
        adapters = max(device.node_size // stride, 1) if is_ring else 1
        return min(adapters * device.network_rate, device.node_rate)
