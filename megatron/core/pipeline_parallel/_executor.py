"""Runs one rank's program."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from megatron.core import parallel_state
from megatron.core._base.errors import UserError
from megatron.core._parallel import baton
from megatron.core._parallel.weight_pass import Backlog
from megatron.core._step.microbatches import Microbatch
from megatron.core._step.timing import timed
from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.pipeline_parallel._choice import delays_weight_gradients
from megatron.core.pipeline_parallel._links import Links
from megatron.core.pipeline_parallel._objective import Objective
from megatron.core.pipeline_parallel._program import Exchange, Wait, program
from megatron.core.pipeline_parallel._tables import Pass, Schedule, WeightPass, passes
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.utils import get_attr_wrapped_model


@dataclass
class Chunk:
    model: Any
    data_iterator: Any
    no_sync: Callable[[], AbstractContextManager[Any]]


@dataclass
class Executor:
    config: ModelParallelConfig
    schedule: Schedule
    chunks: list[Chunk]
    forward_step: Callable[[Any, Any], tuple[Any, Any]]
    microbatch: Callable[[int], Microbatch]
    links: Links
    objective: Objective
    collect_non_loss_data: bool
    _reports: list[Any] = field(default_factory=list)
    _awaiting_backward: dict[Pass, tuple[Tensor | None, Tensor | GradientEdge | None]] = field(
        default_factory=dict
    )
    _backlog: Backlog = field(default_factory=Backlog)

    def run(self, rank: int, admits: Callable[[int], bool]) -> list[Any]:
        """Run the rank's program. Return the loss function's reports, if the rank has the last stage."""
        for step in program(self.schedule, rank):
            if isinstance(step, Exchange):
                self.links.start(step.only(admits))
            elif isinstance(step, Wait):
                self.links.finish_oldest()
            elif isinstance(step, WeightPass):
                backward = Pass(is_backward=True, stage=step.stage, microbatch=step.microbatch)
                with self._on_chunk(backward):  # One that was given up has left nothing.
                    self._backlog.work_off(backward)
            else:
                self._run_passes([work for work in passes(step) if admits(work.microbatch)])
        return self._reports

    def _run_passes(self, works: list[Pass]) -> None:
        """Run a pair, one pass or none."""
        sides = [
            baton.Side(
                work=partial(self._backward if work.is_backward else self._forward, work),
                turn=partial(self._on_chunk, work),
            )
            for work in works
        ]
        if len(sides) == 2:
            baton.alternate(backward=sides[0], forward=sides[1], away=_own_random_streams)
            return
        for side in sides:
            with side.turn():
                side.work()

    @contextmanager
    def _on_chunk(self, work: Pass) -> Iterator[None]:
        """Make the pass's chunk the current one, and hold back its gradients until the last micro-batch.

        `no_sync` covers forward too, which is when torch's own DistributedDataParallel looks at it.
        """
        schedule = self.schedule
        index = work.stage // schedule.ranks
        chunk = self.chunks[index]
        timer = "backward-compute" if work.is_backward else "forward-compute"
        accumulates = not schedule.forward_only and work.microbatch < schedule.microbatches - 1
        earlier = parallel_state.get_virtual_pipeline_model_parallel_rank()
        if schedule.chunks > 1:
            parallel_state.set_virtual_pipeline_model_parallel_rank(index)
        try:
            with timed(self.config.timers, timer, 2), chunk.no_sync() if accumulates else nullcontext():
                yield
        finally:
            parallel_state.set_virtual_pipeline_model_parallel_rank(earlier)

    def _forward(self, work: Pass) -> None:
        chunk = self.chunks[work.stage // self.schedule.ranks]
        trains = not self.schedule.forward_only
        received = self.links.take(work)
        if received is not None:
            set_input_tensor = get_attr_wrapped_model(chunk.model, "set_input_tensor")
            set_input_tensor([received.requires_grad_(trains)])
        grad_mode = nullcontext() if trains else torch.no_grad()
        with self.microbatch(work.microbatch).active(), grad_mode:
            with self._autocast():
                output, loss_func = self.forward_step(chunk.data_iterator, chunk.model)
            root: Tensor | GradientEdge | None
            if work.stage == self.schedule.last_stage:
                root = self._loss(output, loss_func)
            else:
                self.links.give(work, output)
                # Only its place in the graph is kept, so that the output is freed once it is sent.
                root = get_gradient_edge(output) if output.requires_grad else None
        if trains:
            self._awaiting_backward[work._replace(is_backward=True)] = received, root

    def _autocast(self) -> AbstractContextManager[Any]:
        if not self.config.enable_autocast:
            return nullcontext()
        return torch.autocast(self.objective.device.type, self.config.autocast_dtype)

    def _loss(self, output: Any, loss_func: Any) -> Tensor | None:
        """Keep the micro-batch's report, and return what to backpropagate, if anything."""
        if loss_func is None and self.schedule.forward_only:
            self._reports.append(output)
            return None
        if self.collect_non_loss_data:
            self._reports.append(loss_func(output, non_loss_data=True))
            return None
        result = loss_func(output)
        if not isinstance(result, tuple | list) or len(result) not in (2, 3):
            raise UserError("loss_func must return (loss, report) or (loss_sum, num_tokens, report).")
        loss, report = result[0], result[-1]
        tokens = result[1] if len(result) == 3 else None
        self._reports.append(report)
        if self.schedule.forward_only:
            return None
        return self.objective.weigh(loss, tokens)

    def _backward(self, work: Pass) -> None:
        received, root = self._awaiting_backward.pop(work)
        gradient = self.links.take(work)
        if root is not None:
            with self._postponing(work):
                torch.autograd.backward(root, gradient)
        if received is not None:
            self.links.give(work, torch.zeros_like(received) if received.grad is None else received.grad)
            received.grad = None  # The model still holds its latest input.

    @contextmanager
    def _postponing(self, work: Pass) -> Iterator[None]:
        """Leave the weights' gradients to the weight pass, or to the waits for this pass's transfers."""
        if self.schedule.split:
            with self._backlog.collecting(work, fills_waits=False):
                yield
        elif delays_weight_gradients(self.config):
            with self._backlog.collecting(work, fills_waits=True):
                yield
            self._backlog.work_off(work)
        else:
            yield


@contextmanager
def _own_random_streams() -> Iterator[None]:
    """Keep a pass's named random streams during the other's turn, as a recomputation rewinds them."""
    tracker = get_cuda_rng_tracker()
    states = tracker.get_states()
    try:
        yield
    finally:
        tracker.set_states(states)
