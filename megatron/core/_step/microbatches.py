"""What a forward pass needs to know about its micro-batch, beyond the tensors.

Megatron's `forward_step_func(data_iterator, model)` and its module signatures have no slot for this, so
it travels in a variable of the thread, which `torch.compile` can trace. A transformer layer takes it as an
argument and activates it again, which is what makes a recomputed layer see the same value.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from megatron.core._base.errors import UserError
from megatron.core._base.journal import Journal
from megatron.core._parallel import comm
from megatron.core._parallel.packing import Boundaries

T = TypeVar("T")
Metrics = dict[tuple[str, int], Tensor]
"""Detached scalars by name and layer number. Recomputation writes the same key again."""


@dataclass(frozen=True)
class Microbatch:
    first_sample: int | Tensor | None = None
    """Global number of the sample in row 0. None: each model counts the samples it has seen."""
    aux_loss_scale: Tensor | float | None = None
    """Weight of the router losses in backward. None: what `MoEAuxLossAutoScaler` was given."""
    loss_share: float = 1.0
    """Of the tokens that are not padding, the share that has a loss. A loss per token is divided by the
    number of those, so the routers' sums over all tokens are scaled by this to keep their weight."""
    positions_left: Tensor | None = None
    """[b, s / CP]: how many follow each token in its conversation. Multi-token prediction stops there."""
    boundaries: Boundaries | None = None
    """Of packed sequences or of documents. None: each row is one sequence."""
    metrics: Journal[tuple[str, Any], Tensor] = field(default_factory=Journal)
    remembered: Journal[object, Any] = field(default_factory=Journal)

    @contextmanager
    def active(self) -> Iterator[None]:
        earlier, _thread.microbatch = _thread.microbatch, self
        try:
            yield
        finally:
            _thread.microbatch = earlier


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.microbatch: Microbatch | None = None
        self.recomputes = False
        """Whether `tensor_parallel.checkpoint` is running its function again."""
        self.notes: tuple[list[Any], ...] = ()
        """Of each checkpoint that is running its function for the first time, what was `decided` so far."""
        self.earlier_decisions: Iterator[Any] | None = None


_thread = _ThreadState()
_tracker = ModuleTracker()
_written_by_checks = torch.zeros((), device="cpu")


def current() -> Microbatch:
    """Return the active micro-batch, or an empty one whose reports nobody reads."""
    if _thread.microbatch is None:
        return Microbatch(metrics=Journal(), remembered=Journal())
    return _thread.microbatch


@contextmanager
def recomputing() -> Iterator[None]:
    earlier, _thread.recomputes = _thread.recomputes, True
    try:
        yield
    finally:
        _thread.recomputes = earlier


def repeats_a_recorded_pass() -> bool:
    """Say whether our own checkpoint is repeating a pass, which has then run with gradients before."""
    return _thread.recomputes


def is_recomputing() -> bool:
    """Say whether this forward pass runs inside a backward pass. Compiled code is told, and checks it."""
    if not torch.compiler.is_compiling():
        return _tracker.is_bw
    if not _thread.recomputes:
        _refuse_recomputation(_written_by_checks)
    return _thread.recomputes


@torch.library.custom_op("megatron::refuse_recomputation", mutates_args=("witness",))
def _refuse_recomputation(witness: Tensor) -> None:
    """It claims to write to `witness`, since the compiler drops an operator that does nothing."""
    if _tracker.is_bw:
        raise UserError(
            "A compiled layer cannot tell that torch's own checkpoint is recomputing it, and would count its "
            "tokens twice. Use megatron.core.tensor_parallel.checkpoint, or the config's recompute settings."
        )


class Decisions:
    """What one checkpointed call has `decided`, in order."""

    def __init__(self) -> None:
        self._made: list[Any] | None = None

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Note the decisions of the call's first run, and give them to each later one."""
        outer = _thread.notes, _thread.earlier_decisions
        if self._made is None:
            self._made = []
            _thread.notes += (self._made,)
        else:
            _thread.notes, _thread.earlier_decisions = (), iter(self._made)
        try:
            yield
        finally:
            _thread.notes, _thread.earlier_decisions = outer


def decided(decide: Callable[[], T]) -> T:
    """Call `decide`, which reads state that users change between passes. Our checkpoint calls it once."""
    decision = decide() if _thread.earlier_decisions is None else next(_thread.earlier_decisions)
    for notes in _thread.notes:
        notes.append(decision)
    return decision


class Replayable(Generic[T]):
    """State that advances once per forward pass. A recomputation gets the value of the original pass."""

    def __init__(self, value: T) -> None:
        self.latest = value

    def advance(self, step: Callable[[T], T]) -> T:
        remembered = current().remembered
        if is_recomputing():
            return remembered.get(self, self.latest)
        remembered[self] = self.latest = step(self.latest)
        return self.latest


class SampleCounter:
    """Numbers the samples of callers who do not, in the order in which our data loader would deal them."""

    def __init__(self) -> None:
        self._seen = Replayable(torch.tensor(0, device="cpu"))  # Compiled code is specialised on a number.

    def first_sample(self, batch_size: int, dp_group: comm.Group) -> int | Tensor:
        if (given := current().first_sample) is not None:
            return given
        ranks = comm.size(dp_group)
        end = self._seen.advance(lambda seen: seen + batch_size * ranks)
        first = end - batch_size * (ranks - comm.rank(dp_group))
        return first if torch.compiler.is_compiling() else int(first)
