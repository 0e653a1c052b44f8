"""Garbage collection at the same step on all ranks. Left to itself, each rank stalls the rest in turn."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from megatron.core._base.phases import phase
from megatron.training._flags.args import Args

_DEFAULT_INTERVAL = 100
_YOUNG, _ALL = 1, 2


@contextmanager
def scheduled(args: Args) -> Iterator[None]:
    """Leave collecting to `collect`, and set aside what exists, so that it never walks all of torch."""
    was_enabled = gc.isenabled()
    gc.collect(_ALL if args.load or args.pretrained_checkpoint else _YOUNG)
    gc.freeze()
    gc.disable()
    try:
        yield
    finally:
        gc.unfreeze()
        if was_enabled:
            gc.enable()


@phase("garbage")
def collect(args: Args, before_evaluation: bool) -> None:
    """Collect after a step: everything if that is due, else the young objects unless `--manual-gc`."""
    interval = args.manual_gc_interval
    if not interval and not args.manual_gc:
        interval = _DEFAULT_INTERVAL
    is_due = bool(interval) and args.iteration % interval == 0
    is_for_evaluation = before_evaluation and args.manual_gc and args.manual_gc_eval
    if is_due or is_for_evaluation:
        gc.collect()
    elif not args.manual_gc:
        gc.collect(_YOUNG)
