"""The part of a backward pass that nothing waits for: the products that give the weights' gradients.

Kernels hand these to `add_later`. They run at once unless a `Backlog` collects them. Each gradient buffer
gets its addends in the plain order either way, so no bit changes.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.core._base import phases
from megatron.core._base.errors import UserError


class _Product:
    """Holds its operands until it has run, which it does once."""

    def __init__(self, add: Callable[..., None], total: Tensor, operands: tuple[Any, ...]) -> None:
        self._call: tuple[Callable[..., None], Tensor, tuple[Any, ...]] | None = add, total, operands
        self._versions = _versions(operands)
        self._phase = phases.current()

    def __call__(self) -> None:
        if self._call is None:
            return
        (add, total, operands), self._call = self._call, None
        if _versions(operands) != self._versions:
            raise UserError(
                "A layer's input or its output's gradient was changed in place before its weight's gradient "
                "was computed. Change a copy, or drop --delay-wgrad-compute and --pipeline-schedule."
            )
        kind = total.device.type
        is_cast = not total.is_meta and torch.is_autocast_enabled(kind)
        no_autocast = torch.autocast(kind, enabled=False) if is_cast else nullcontext()
        with torch.no_grad(), no_autocast, phases.phase(self._phase):
            add(total, *operands)


def _versions(operands: tuple[Any, ...]) -> list[int]:
    return [operand._version for operand in operands if isinstance(operand, Tensor)]


class Backlog:
    """What the backward passes of one step have postponed."""

    def __init__(self) -> None:
        self.by_pass: dict[Hashable, deque[Callable[[], None]]] = defaultdict(deque)
        self.by_buffer: dict[int, list[_Product]] = defaultdict(list)

    @contextmanager
    def collecting(self, name: Hashable, fills_waits: bool) -> Iterator[None]:
        """Surround a backward pass. With `fills_waits`, it works its backlog off behind its transfers."""
        _thread.collector = _Collector(self, name, fills_waits)
        try:
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            _thread.collector = None

    def work_off(self, name: Hashable) -> None:
        jobs = self.by_pass.pop(name, deque())
        for _ in range(len(jobs)):
            jobs.popleft()()


class _Collector(NamedTuple):
    backlog: Backlog
    name: Hashable
    fills_waits: bool


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.collector: _Collector | None = None


_thread = _ThreadState()


def _collector() -> _Collector | None:
    return None if torch.compiler.is_compiling() else _thread.collector


def add_later(add: Callable[..., None], total: Tensor, *operands: Any) -> None:
    """Call `add(total, *operands)`, now or in the weight pass. It must make no collective."""
    collector = _collector()
    if collector is None:
        add(total, *operands)
        return
    product = _Product(add, total, operands)
    collector.backlog.by_pass[collector.name].append(product)
    collector.backlog.by_buffer[id(total)].append(product)


@contextmanager
def at_once() -> Iterator[None]:
    """Postpone nothing inside."""
    collector, _thread.collector = _thread.collector, None
    try:
        yield
    finally:
        _thread.collector = collector


def settle(total: Tensor) -> None:
    """Make the additions to `total` that any pass has postponed, before it is read or added to directly."""
    if collector := _collector():
        for product in collector.backlog.by_buffer.pop(id(total), ()):
            product()


def afterwards(callback: Callable[[], None]) -> None:
    """Call it once the gradients that this backward pass has reached so far are complete."""
    if collector := _collector():
        collector.backlog.by_pass[collector.name].append(callback)
    else:
        callback()


def fills_waits() -> bool:
    collector = _collector()
    return collector is not None and collector.fills_waits


def fill_a_wait() -> None:
    if (collector := _collector()) and collector.fills_waits:
        collector.backlog.work_off(collector.name)
