"""Garbage collection at the same step on all ranks. Left to itself, each rank stalls the rest in turn."""

import gc
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from megatron.core._base.phases import phase

_DEFAULT_INTERVAL = 100
_YOUNG, _ALL = 1, 2


@contextmanager
def scheduled(args: Namespace) -> Iterator[None]:
    """What exists by now is set aside, so that a full collection need not walk through all of torch."""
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
def collect(args: Namespace, before_evaluation: bool) -> None:
    """After each step."""
    interval = args.manual_gc_interval or (0 if args.manual_gc else _DEFAULT_INTERVAL)
    is_due = interval and args.iteration % interval == 0
    if is_due or (before_evaluation and args.manual_gc and args.manual_gc_eval):
        gc.collect()
    elif not args.manual_gc:
        gc.collect(_YOUNG)
