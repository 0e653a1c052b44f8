"""A thread that cannot keep the process alive if its work hangs, as that on a disk may."""

import atexit
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_SECONDS_TO_END_A_JOB_AT_EXIT = 5


class DaemonThread:
    """Runs jobs in order. Python would wait at exit for a `ThreadPoolExecutor`, however long its job took.

    Once this object is dropped, the thread finishes the jobs that it has and ends.
    """

    def __init__(self, name: str) -> None:
        jobs = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        exiting = threading.Event()

        def work() -> None:
            for job, outcome in iter(jobs.get, None):
                if exiting.is_set():
                    return
                try:
                    outcome.set_result(job())
                except BaseException as error:
                    outcome.set_exception(error)
                del job, outcome  # They may hold a whole model, and the next job may never come.

        def stop() -> None:
            """Wait a little, since a thread that is inside torch when Python ends can abort the process."""
            exiting.set()
            jobs.put(None)
            thread.join(_SECONDS_TO_END_A_JOB_AT_EXIT)

        self._jobs = jobs
        thread = threading.Thread(target=work, name=name, daemon=True)
        thread.start()
        weakref.finalize(self, jobs.put, None)
        atexit.register(stop)

    def submit(self, job: Callable[[], T]) -> Future[T]:
        outcome = Future[T]()
        self._jobs.put((job, outcome))
        return outcome
