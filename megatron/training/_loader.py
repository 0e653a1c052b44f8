"""Micro-batches of a dataset, read ahead by one thread."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data import default_collate

from megatron.core import parallel_state
from megatron.core._errors import RunError
from megatron.core._phases import phase
from megatron.core.datasets._samplers import sample_numbers

_AHEAD = 4


class Loader(Iterator[Any]):
    """This data-parallel rank's micro-batches, from global sample `first` on.

    With `wrap`, a dataset that runs out is read again from its start.
    """

    def __init__(self, dataset: Any, first: int, args: Any, wrap: bool = False) -> None:
        self._dataset, self._args, self._wrap = dataset, args, wrap
        self._next = first + parallel_state.get_data_parallel_rank() * args.micro_batch_size
        self._pinned = torch.cuda.is_available()
        device = torch.cuda.current_device() if self._pinned else -1  # A negative device changes nothing.
        self._thread = ThreadPoolExecutor(1, "loader", torch.cuda.set_device, (device,))
        self._reads: deque[Future[Any]] = deque()

    @phase("data")
    def __next__(self) -> Any:
        args = self._args
        for _ in range(_AHEAD + 1 - len(self._reads)):
            self._reads.append(self._thread.submit(self._read, self._next))
            self._next += args.micro_batch_size * args.data_parallel_size
        try:
            return self._reads.popleft().result(60 * args.distributed_timeout_minutes)
        except TimeoutError:
            raise RunError(
                f"Reading a micro-batch took over --distributed-timeout-minutes "
                f"{args.distributed_timeout_minutes}; check the disk that holds the data."
            ) from None

    def _read(self, first: int) -> Any:
        args, length = self._args, len(self._dataset)
        if self._wrap:
            numbers = [number % length for number in range(first, first + args.micro_batch_size)]
        else:
            cyclic = args.dataloader_type == "cyclic"
            numbers = sample_numbers(
                first, args.micro_batch_size, length, cyclic=cyclic, seed=args.seed
            ).tolist()
        batch = default_collate([self._dataset[number] for number in numbers])
        if self._pinned and isinstance(batch, dict):
            return {
                key: value.pin_memory() if torch.is_tensor(value) else value for key, value in batch.items()
            }
        return batch
