"""Runs one rank's program."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from megatron.core import parallel_state
from megatron.core._base.errors import UserError
from megatron.core._step.microbatches import Microbatch
from megatron.core._step.timing import timed
from megatron.core.pipeline_parallel._links import Links
from megatron.core.pipeline_parallel._objective import Objective
from megatron.core.pipeline_parallel._program import Exchange, Wait, program
from megatron.core.pipeline_parallel._tables import Pass, Schedule
from megatron.core.utils import get_attr_wrapped_model


@dataclass
class Chunk:
    model: Any
    data_iterator: Any
    no_sync: Callable[[], AbstractContextManager[Any]]


@dataclass
class Executor:
    config: Any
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

    def run(self, rank: int) -> list[Any]:
        """The reports of the loss function, if this rank has the last stage."""
        for step in program(self.schedule, rank):
            if isinstance(step, Exchange):
                self.links.start(step)
            elif isinstance(step, Wait):
                self.links.finish_oldest()
            else:
                with self._on_chunk(step) as chunk:
                    (self._backward if step.is_backward else self._forward)(step, chunk)
        return self._reports

    @contextmanager
    def _on_chunk(self, work: Pass) -> Iterator[Chunk]:
        """`no_sync` covers forward too, which is when torch's own DistributedDataParallel looks at it."""
        schedule, index = self.schedule, work.stage // self.schedule.ranks
        accumulates = not schedule.forward_only and work.microbatch < schedule.microbatches - 1
        earlier = parallel_state.get_virtual_pipeline_model_parallel_rank()
        parallel_state.set_virtual_pipeline_model_parallel_rank(index if schedule.chunks > 1 else earlier)
        try:
            with (
                timed(self.config.timers, "backward-compute" if work.is_backward else "forward-compute", 2),
                self.chunks[index].no_sync() if accumulates else nullcontext(),
            ):
                yield self.chunks[index]
        finally:
            parallel_state.set_virtual_pipeline_model_parallel_rank(earlier)

    def _forward(self, work: Pass, chunk: Chunk) -> None:
        trains, config = not self.schedule.forward_only, self.config
        received = self.links.take(work)
        if received is not None:
            get_attr_wrapped_model(chunk.model, "set_input_tensor")([received.requires_grad_(trains)])
        device = self.objective.device
        autocast = torch.autocast(device.type, config.autocast_dtype) if config.enable_autocast else None
        with self.microbatch(work.microbatch).active(), nullcontext() if trains else torch.no_grad():
            with autocast or nullcontext():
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

    def _loss(self, output: Any, loss_func: Any) -> Tensor | None:
        if self.collect_non_loss_data or (loss_func is None and self.schedule.forward_only):
            self._reports.append(output if loss_func is None else loss_func(output, non_loss_data=True))
            return None
        result = loss_func(output)
        if not isinstance(result, tuple | list) or len(result) not in (2, 3):
            raise UserError("loss_func must return (loss, report) or (loss_sum, num_tokens, report).")
        self._reports.append(result[-1])
        return None if self.schedule.forward_only else self.objective.weigh(*result[:-1])

    def _backward(self, work: Pass, _: Chunk) -> None:
        received, root = self._awaiting_backward.pop(work)
        gradient = self.links.take(work)
        if root is not None:
            torch.autograd.backward(root, gradient)
        if received is not None:
            self.links.give(work, torch.zeros_like(received) if received.grad is None else received.grad)
            received.grad = None  # The model still holds its latest input.
