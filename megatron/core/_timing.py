"""Timing a block of code whose config may have no timers."""

from collections.abc import Iterator
from contextlib import contextmanager

from megatron.core.timers import Timers


@contextmanager
def timed(timers: Timers | None, name: str, log_level: int) -> Iterator[None]:
    """Add the block's time to the timer `name`. Makes no barrier."""
    if timers is None:
        yield
        return
    timer = timers(name, log_level)
    timer.start()
    try:
        yield
    finally:
        timer.stop()
