"""Timing a block of code whose config may have no timers."""

from collections.abc import Iterator
from contextlib import contextmanager

from megatron.core._base.phases import phase
from megatron.core.timers import Timers

_PHASES = {
    "batch-generator": "data",
    "forward-compute": "forward",
    "backward-compute": "backward",
    "all-grads-sync": "gradient-sync",
    "layernorm-grads-all-reduce": "gradient-sync",
    "embedding-grads-all-reduce": "gradient-sync",
    "params-all-gather": "parameter-sync",
    "optimizer": "optimizer",
    "evaluate": "evaluation",
}
"""The timers that are also phases, whatever the log level."""


@contextmanager
def timed(timers: Timers | None, name: str, log_level: int) -> Iterator[None]:
    """Add the block's time to the timer `name`. Makes no barrier."""
    timer = None if timers is None else timers(name, log_level)
    if timer:
        timer.start()
    try:
        with phase(_PHASES.get(name)):
            yield
    finally:
        if timer:
            timer.stop()
