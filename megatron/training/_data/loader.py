"""Micro-batches of a dataset, read ahead by one thread."""

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch.utils.data import default_collate

from megatron.core import parallel_state
from megatron.core._base.errors import RunError
from megatron.core._base.phases import phase
from megatron.core.datasets._samplers import sample_numbers

_AHEAD = 4
_SECONDS_TO_END_A_READ_AT_EXIT = 5


class Loader(Iterator[Any]):
    """This data-parallel rank's micro-batches, from global sample `first` on.

    With `wrap`, a dataset that runs out is read again from its start.
    """

    def __init__(self, dataset: Any, first: int, args: Any, wrap: bool = False) -> None:
        self._args, self._read = args, partial(_read, dataset, args, wrap)
        self._next = first + parallel_state.get_data_parallel_rank() * args.micro_batch_size
        self._thread = _DaemonThread()
        self._reads: deque[Future[Any]] = deque()

    @phase("data")
    def __next__(self) -> Any:
        args = self._args
        for _ in range(_AHEAD + 1 - len(self._reads)):
            self._reads.append(self._thread.submit(partial(self._read, self._next)))
            self._next += args.micro_batch_size * args.data_parallel_size
        try:
            return self._reads.popleft().result(60 * args.distributed_timeout_minutes)
        except TimeoutError:
            raise RunError(
                f"Reading a micro-batch took over --distributed-timeout-minutes "
                f"{args.distributed_timeout_minutes}; check the disk that holds the data."
            ) from None


def _read(dataset: Any, args: Any, wrap: bool, first: int) -> Any:
    size, length = args.micro_batch_size, len(dataset)
    if wrap:
        numbers = [number % length for number in range(first, first + size)]
    else:
        cyclic = args.dataloader_type == "cyclic"
        numbers = sample_numbers(first, size, length, cyclic=cyclic, seed=args.seed).tolist()
    batch = default_collate([dataset[number] for number in numbers])
    if torch.cuda.is_available() and isinstance(batch, dict):
        return {key: value.pin_memory() if torch.is_tensor(value) else value for key, value in batch.items()}
    return batch


class _DaemonThread:
    """Runs jobs in order. Python would wait at exit for a `ThreadPoolExecutor`, even on a disk that hangs."""

    def __init__(self) -> None:
        jobs = self._jobs = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        device = torch.cuda.current_device() if torch.cuda.is_available() else -1  # -1 changes nothing.
        exiting = threading.Event()

        def work() -> None:
            torch.cuda.set_device(device)
            for job, outcome in iter(jobs.get, None):
                if exiting.is_set():
                    return
                try:
                    outcome.set_result(job())
                except BaseException as error:
                    outcome.set_exception(error)

        def stop() -> None:
            """A thread that is still inside torch when Python ends can abort the process."""
            exiting.set()
            jobs.put(None)
            thread.join(_SECONDS_TO_END_A_READ_AT_EXIT)

        thread = threading.Thread(target=work, name="loader", daemon=True)
        thread.start()
        weakref.finalize(self, jobs.put, None)
        atexit.register(stop)

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        outcome = Future[Any]()
        self._jobs.put((job, outcome))
        return outcome
