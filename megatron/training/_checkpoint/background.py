"""`--async-save`: one thread on each rank writes a copy of the state while training goes on."""

import copy
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch

from megatron.core._base.daemon_thread import DaemonThread
from megatron.core._base.errors import RunError
from megatron.core._parallel import comm
from megatron.core.dist_checkpointing import ShardedTensor, _ranks
from megatron.core.dist_checkpointing._format import is_main_copy


class Writer:
    """Runs one save at a time. All ranks make the same calls.

    The threads talk over a gloo group of their own, so their collectives need no order with training's.
    They make no CUDA call, so a save goes on while the device is blocked.
    """

    def __init__(self, timeout_minutes: float) -> None:
        self._minutes = timeout_minutes
        everyone = [comm.members(comm.world())]
        self._group = comm.new_groups(everyone, timedelta(minutes=timeout_minutes), backend="gloo")
        self._pending: Future[None] | None = None
        self._deadline: float | None = None

    def start(self, save: Callable[[dict[str, Any]], None], state: dict[str, Any]) -> None:
        """Call `save` on a copy of `state`. The last save ends first, so there is never a second copy."""
        self.wait()
        snapshot = _on_host(state)

        def write() -> None:
            _ranks.GROUP.set(self._group)
            save(snapshot)
            snapshot.clear()

        self._pending = DaemonThread("checkpoint-writer").submit(write)

    def poll(self) -> None:
        """If the save has failed, raise its error on all ranks at the same step."""
        if self._pending is not None:
            done = torch.tensor([int(self._pending.done())], device=comm.device(comm.world()))
            if comm.all_reduce(done, comm.world(), "min").item():
                self.wait()

    def join(self) -> None:
        """Wait for the save to end, in whatever way. Any thread may call it; the calls share one limit."""
        if (pending := self._pending) is not None:
            if self._deadline is None:
                self._deadline = time.monotonic() + 60 * self._minutes
            futures.wait([pending], max(self._deadline - time.monotonic(), 0))

    def wait(self) -> None:
        """Wait until the checkpoint is published. It makes no collective, so a failing run may call it."""
        self.join()
        pending, self._pending, self._deadline = self._pending, None, None
        if pending is None:
            return
        if not pending.done():
            raise RunError(
                f"The background save did not end within --distributed-timeout-minutes {self._minutes}. "
                "Earlier checkpoints are kept. Check the disk, or raise the limit."
            )
        pending.result()


def _on_host(node: Any) -> Any:
    if isinstance(node, ShardedTensor):
        # Of a copy that another rank writes, only the dtype is read.
        data = node.data if is_main_copy(node) else node.data.new_empty(0)
        return replace(node, data=_on_host(data))
    if isinstance(node, torch.Tensor):
        return node.detach().to("cpu", copy=True)
    if isinstance(node, Mapping):
        return {key: _on_host(value) for key, value in node.items()}
    if type(node) in (list, tuple):
        return type(node)(map(_on_host, node))
    return copy.deepcopy(node)
