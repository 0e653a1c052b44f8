"""Every time the host waits for the device."""

import threading
from contextlib import contextmanager
from typing import NamedTuple

from support.rehearsal import faults


class Wait(NamedTuple):
    why: str
    file: str
    line: int
    thread: str


log = []


def note(why):
    log.append(Wait(why, *faults.caller(), threading.current_thread().name))


@contextmanager
def counted():
    """A list that holds this thread's waits once the block has ended."""
    first, found = len(log), []
    yield found
    found += [wait for wait in log[first:] if wait.thread == threading.current_thread().name]
