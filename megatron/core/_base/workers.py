"""An ordered, streaming map over worker processes.

Processes parse the JSON and pack the ids too. With the tokenizers' own threads that work would be serial, and
it is up to a tenth of the whole.

Each worker has a pipe of its own, so its death is an end of file, even in the middle of a reply. The standard
pools share one queue among their workers, and can wait on it for ever.
"""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice
from multiprocessing.connection import Connection
from typing import Any

from megatron.core._base.errors import RunError, UserError

_REPLY_SECONDS = 3600


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(
    function: Callable[[Any], Any], items: Iterator[Any], workers: int
) -> Generator[Any, None, None]:
    """Map `function` over `items`, one at a time in each of `workers` processes. Closing it ends them."""
    first = list(islice(items, workers))
    if len(first) <= 1:
        yield from map(function, chain(first, items))
        return
    with ExitStack() as cleanup:
        busy = deque(_Worker(cleanup) for _ in first)
        for worker in busy:
            worker.send(function)
        for worker, item in zip(busy, first, strict=True):
            worker.send(item)
        for item in items:
            result = busy[0].receive()
            busy[0].send(item)
            busy.rotate(-1)
            yield result
        for worker in busy:
            yield worker.receive()


class _Worker:
    def __init__(self, cleanup: ExitStack) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        with theirs:
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
        cleanup.callback(self._pipe.close)
        cleanup.callback(self._process.join, 10)
        cleanup.callback(self._process.kill)

    def send(self, message: Any) -> None:
        try:
            self._pipe.send(message)
        except OSError:
            raise self._lost() from None

    def receive(self) -> Any:
        try:
            if not self._pipe.poll(_REPLY_SECONDS):
                raise RunError(f"Worker {self._process.pid} gave no answer in {_REPLY_SECONDS} seconds.")
            reply = self._pipe.recv()
        except (EOFError, OSError):
            raise self._lost() from None
        if isinstance(reply, UserError):
            raise reply
        return reply

    def _lost(self) -> RunError:
        self._process.join(10)
        return RunError(
            f"Worker {self._process.pid} ended with exit code {self._process.exitcode}. "
            "If memory ran out, lower --workers."
        )


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent, which ends its workers.
    with suppress(EOFError, ConnectionError):
        function = pipe.recv()
        for item in iter(pipe.recv, None):
            try:
                pipe.send(function(item))
            except UserError as error:
                pipe.send(error)
