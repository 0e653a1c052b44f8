"""What a forward pass needs to know about its micro-batch, beyond the tensors.

Megatron's `forward_step_func(data_iterator, model)` and its module signatures have no slot for this, so
it travels in a context variable. A transformer layer takes it as an argument and activates it again,
which is what makes a recomputed layer see the same value.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from megatron.core import _comm

T = TypeVar("T")
Metrics = dict[tuple[str, int], Tensor]
"""Detached scalars by name and layer number. Recomputation writes the same key again."""


@dataclass(frozen=True)
class Microbatch:
    first_sample: int | None = None
    """Global number of the sample in row 0. None: each model counts the samples it has seen."""
    aux_loss_scale: Tensor | float | None = None
    """Weight of the router losses in backward. None: what `MoEAuxLossAutoScaler` was given."""
    boundaries: tuple[int, ...] | None = None
    """Where packed sequences begin and end, before the split over context-parallel ranks."""
    metrics: Metrics = field(default_factory=dict)
    remembered: dict[object, Any] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Microbatch | None] = ContextVar("microbatch", default=None)
_tracker = ModuleTracker()


def current() -> Microbatch:
    return _current.get() or Microbatch()


def is_recomputing() -> bool:
    return _tracker.is_bw


class Replayable(Generic[T]):
    """State that advances once per forward pass. A recomputation gets the value of the original pass."""

    def __init__(self, value: T) -> None:
        self.latest = value

    def advance(self, step: Callable[[T], T]) -> T:
        remembered = current().remembered
        if not is_recomputing():
            remembered[self] = self.latest = step(self.latest)
        return remembered.get(self, self.latest)


class SampleCounter:
    """Numbers the samples of callers who do not, in the order in which our data loader would deal them."""

    def __init__(self) -> None:
        self._seen = Replayable(0)

    def first_sample(self, batch_size: int, dp_group: _comm.Group) -> int:
        if (given := current().first_sample) is not None:
            return given
        ranks = _comm.size(dp_group)
        end = self._seen.advance(lambda seen: seen + batch_size * ranks)
        return end - batch_size * (ranks - _comm.rank(dp_group))
