"""Micro-batches of a dataset, read ahead by one thread."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import default_collate

from megatron.core import parallel_state
from megatron.core._base.daemon_thread import DaemonThread
from megatron.core._base.errors import RunError
from megatron.core._base.phases import phase
from megatron.core.datasets._samplers import sample_numbers
from megatron.training._data.failures import Failures

_AHEAD = 4


@dataclass(frozen=True)
class MicroBatches:
    """Says which samples of a dataset make each micro-batch."""

    dataset: Any
    size: int
    seed: int
    cyclic: bool
    """Whether each pass over the dataset has an order of its own."""
    wrap: bool
    """Whether a dataset that runs out is read again from its start."""

    def read(self, first: int) -> Any:
        """Collate the micro-batch that starts at global sample `first`."""
        length = len(self.dataset)
        if self.wrap:
            numbers = [number % length for number in range(first, first + self.size)]
        else:
            numbers = sample_numbers(first, self.size, length, cyclic=self.cyclic, seed=self.seed).tolist()
        batch = default_collate([self.dataset[number] for number in numbers])
        if torch.cuda.is_available() and isinstance(batch, dict):
            return {key: item.pin_memory() if torch.is_tensor(item) else item for key, item in batch.items()}
        return batch


class Loader(Iterator[Any]):
    """Yields this data-parallel rank's micro-batches, from global sample `first` on."""

    def __init__(self, batches: MicroBatches, first: int, timeout_minutes: float, failures: Failures) -> None:
        self._failures = failures
        self._batches, self._minutes = batches, timeout_minutes
        self._next = first + parallel_state.get_data_parallel_rank() * batches.size
        self._stride = parallel_state.get_data_parallel_world_size() * batches.size
        self._reads: deque[Future[Any]] = deque()
        self._thread = DaemonThread("loader")
        if torch.cuda.is_available():  # A new thread would pin memory through device 0.
            self._thread.submit(partial(torch.cuda.set_device, torch.cuda.current_device())).result()

    @phase("data")
    def __next__(self) -> Any:
        for _ in range(_AHEAD + 1 - len(self._reads)):
            self._reads.append(self._thread.submit(partial(self._batches.read, self._next)))
            self._next += self._stride
        try:
            self._failures.spare = batch = self._reads.popleft().result(60 * self._minutes)
        except TimeoutError:
            limit = f"--distributed-timeout-minutes {self._minutes}"
            problem = f"Reading a micro-batch took over {limit}; check the disk that holds the data."
            return self._failures.instead_of(RunError(problem))
        except Exception as error:
            return self._failures.instead_of(error)
        return batch
