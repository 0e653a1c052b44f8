"""The transfers between one pipeline rank and its neighbours."""

from collections import deque
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core._step.timing import timed
from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.pipeline_parallel._program import Exchange
from megatron.core.pipeline_parallel._tables import Pass, Schedule
from megatron.core.process_groups_config import ProcessGroupCollection

_introduced: WeakSet[Any] = WeakSet()


def activation_shape(
    config: ModelParallelConfig, groups: ProcessGroupCollection, length: int, rows: int
) -> tuple[int, ...] | None:
    """Return the shape of what one stage hands to the next. It is None if it varies, or nothing is sent."""
    if config.variable_seq_lengths or comm.size(groups.pp) == 1:
        return None
    shares = comm.size(groups.cp)
    if config.sequence_parallel:
        shares *= comm.size(groups.tp)
    hidden_size = config.hidden_size  # type: ignore[attr-defined]  # A pipelined model's config adds it.
    return length // shares, rows, hidden_size


def activation_dtype(config: ModelParallelConfig) -> torch.dtype:
    if config.pipeline_dtype:
        dtype = config.pipeline_dtype
    elif config.fp16:
        dtype = torch.float16
    elif config.bf16:
        dtype = torch.bfloat16
    else:
        dtype = config.params_dtype
    if getattr(config, "fp32_residual_connection", False):
        return torch.promote_types(dtype, torch.float32)
    return dtype


class Links:
    """Tensors are filed under the pass that they feed. With `shape=None`, the sender announces each shape."""

    def __init__(
        self,
        config: ModelParallelConfig,
        group: comm.Group,
        schedule: Schedule,
        shape: tuple[int, ...] | None,
    ) -> None:
        self._group = group
        self._schedule = schedule
        self._shape = shape
        self._timers = config.timers
        self._dtype = activation_dtype(config)
        self._device = comm.device(group)
        self._outbox: dict[Pass, Tensor] = {}
        self._inbox: dict[Pass, Tensor] = {}
        self._gradient_shapes: dict[Pass, tuple[int, ...]] = {}
        self._open: deque[tuple[Exchange, list[comm.Pending]]] = deque()
        if comm.size(group) > 1 and group not in _introduced:
            self._introduce()

    def _introduce(self) -> None:
        """Check that the ranks agree, in a collective of them all: NCCL needs that before any exchange."""
        settings = comm.all_gather_objects(f"{self._schedule}, {self._shape}, {self._dtype}", self._group)
        if len(set(settings)) > 1:
            raise UserError(
                "The pipeline ranks disagree on the schedule or on the shape and dtype of the activations; "
                f"give them the same arguments and config. By rank: {'; '.join(settings)}."
            )
        _introduced.add(self._group)

    def take(self, work: Pass) -> Tensor | None:
        """Return the input of `work`, unless it begins at an end of the pipeline."""
        return None if self._schedule.source(work) is None else self._inbox.pop(work)

    def give(self, work: Pass, result: Any) -> None:
        """Keep the result of `work` for the next exchange."""
        consumer = self._schedule.consumer(work)
        assert consumer is not None
        if not work.is_backward:
            self._check(work, result)
            self._gradient_shapes[work._replace(is_backward=True)] = tuple(result.shape)
        self._outbox[consumer] = result.detach()

    def _check(self, work: Pass, output: Any) -> None:
        """Check a stage's output, since the receiver would take any bytes for what it expects."""
        returned = f"Pipeline stage {work.stage} returned"
        if not isinstance(output, Tensor) or output.ndim != 3:
            found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise UserError(f"{returned} {found}; all stages but the last must return one [s, b, h] tensor.")
        if self._shape is not None and output.shape != self._shape:
            raise UserError(
                f"{returned} shape {list(output.shape)}, but seq_length, micro_batch_size and hidden_size "
                f"give {list(self._shape)}; correct them, or set variable_seq_lengths=True in the config."
            )
        if output.dtype != self._dtype:
            raise UserError(
                f"{returned} {output.dtype}, but the next expects {self._dtype}; "
                f"set pipeline_dtype={output.dtype} in the config."
            )

    def start(self, exchange: Exchange) -> None:
        with timed(self._timers, _timer_name(exchange), 2):
            sends = {peer: self._outbox.pop(work) for peer, work in exchange.sends.items()}
            batches: list[comm.Pending] = []
            if self._shape is None:
                shapes, batches = self._announce(exchange, sends)
            else:
                shapes = dict.fromkeys(exchange.receives, self._shape)
            receives = {}
            for peer, work in exchange.receives.items():
                shape = self._gradient_shapes.pop(work) if work.is_backward else shapes[peer]
                receives[peer] = torch.empty(shape, dtype=self._dtype, device=self._device)
            if sends or receives:
                batches.append(comm.start_point_to_point(sends, receives, self._group))
            self._open.append((exchange, batches))

    def _announce(
        self, exchange: Exchange, sends: dict[int, Tensor]
    ) -> tuple[dict[int, tuple[int, ...]], list[comm.Pending]]:
        """Swap the shapes of activations. Return those heard, by peer, and any transfer that is still open.

        The shape of a gradient is known from the forward pass.
        """
        told = {
            peer: torch.tensor(sends[peer].shape, device=self._device)
            for peer, work in exchange.sends.items()
            if not work.is_backward
        }
        asked = {
            peer: torch.empty(3, dtype=torch.int64, device=self._device)
            for peer, work in exchange.receives.items()
            if not work.is_backward
        }
        if asked:
            heard = comm.start_point_to_point(told, asked, self._group).wait()
            return {peer: tuple(shape.tolist()) for peer, shape in heard.items()}, []
        if told:
            return {}, [comm.start_point_to_point(told, {}, self._group)]
        return {}, []

    def finish_oldest(self) -> None:
        """Wait for the oldest open exchange, and let go of what it sent."""
        exchange, batches = self._open.popleft()
        with timed(self._timers, _timer_name(exchange), 2):
            for batch in batches:
                self._inbox |= {exchange.receives[peer]: tensor for peer, tensor in batch.wait().items()}


def _timer_name(exchange: Exchange) -> str:
    if len(exchange.receives) > 1:
        return "forward-backward-send-forward-backward-recv"
    return "-".join(
        f"{'backward' if work.is_backward else 'forward'}-{verb}"
        for verb, transfers in (("send", exchange.sends), ("recv", exchange.receives))
        for work in transfers.values()
    )
