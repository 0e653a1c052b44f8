"""Follows a chunk's passes from unit to unit: gathers one ahead, and frees and reduces behind.

Everything happens at fixed places of the passes, so all ranks make their collectives in one order. A forward
and a backward pass may be under way at once, and in the same unit: each has its own state, and the buckets
count their users.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from megatron.core._base.errors import UserError
from megatron.core._base.sharded_module import Around
from megatron.core._step import microbatches
from megatron.core.distributed._saved_weights import saved_by_place
from megatron.core.distributed._unit_buckets import GradientBucket, WeightBucket

_NAN_BYTE = 255
"""Memory that is full of it reads as NaN in every floating dtype."""


class UnitBuckets:
    def __init__(self, modules: Sequence[nn.Module], buckets: Sequence[GradientBucket]) -> None:
        self.modules = list(modules)
        self.gradients = list(buckets)
        self.weights = [bucket for bucket in buckets if isinstance(bucket, WeightBucket)]


@dataclass(eq=False)
class _Use:
    """One call of a unit, which a backward pass may come to."""

    unit: UnitBuckets
    earlier: UnitBuckets | None
    """The one that it comes to next."""


@dataclass
class _Forward:
    expected: Sequence[UnitBuckets]
    called: list[UnitBuckets] = field(default_factory=list)
    ahead: UnitBuckets | None = None
    last_recorded: UnitBuckets | None = None


class Passes:
    """Takes over the `forward` of `root` and of the units. `is_last` says whether a pass ends its step."""

    def __init__(self, root: nn.Module, units: Sequence[UnitBuckets], is_last: Callable[[], bool]) -> None:
        self._root, self._is_last = root, is_last
        self.units = list(units)
        self._orders = {True: list(units), False: list(units)}
        """The units of the last forward pass, by whether it trained. Some are called twice, or left out."""
        self._forward: _Forward | None = None
        self._backward: _Use | None = None
        self._reducing: list[GradientBucket] = []
        self._freed: WeakSet[Any] = WeakSet()
        """The storages of gathered weights that something still holds after their release."""
        vars(root)["forward"] = partial(self._call_root, root.forward)
        for unit in units:
            for module in unit.modules:
                vars(module)["forward"] = Around(self._call_unit, unit, module.forward)

    def abandon(self) -> None:
        """Forget a backward pass that raised an error. It starts no collective."""
        use, self._backward = self._backward, None
        if use is not None:
            for bucket in use.unit.gradients:
                bucket.drop()
            self._release(use.unit)
            self._release(use.earlier)
        self._collect()

    def before_update(self) -> None:
        """A view of a weight that a layer has kept would miss the update. As NaN it cannot go unnoticed."""
        if any(bucket.users for unit in self.units for bucket in unit.weights):
            raise UserError("The optimizer cannot step inside `with model.whole_weights():`; leave it first.")
        for storage in list(self._freed):
            storage.fill_(_NAN_BYTE)
        self._freed.clear()

    def _call_root(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trains = self._root.training
        self._forward = state = _Forward(self._orders[trains])
        try:
            return forward(*args, **kwargs)
        finally:
            self._forward, self._orders[trains] = None, state.called
            self._release(state.ahead)

    def _call_unit(self, unit: UnitBuckets, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        state = None if microbatches.is_recomputing() else self._forward
        with ExitStack() as stack:
            self._hold(unit)
            stack.callback(self._release, unit)
            if state is not None:
                self._look_ahead(state, unit)
            self._show(unit)
            with saved_by_place(unit.weights):
                result = forward(*args, **kwargs)
        use = _Use(unit, state.last_recorded if state else None)
        given = {id(value) for value in tree_leaves((args, kwargs))}
        for output in tree_leaves(result):
            if isinstance(output, Tensor) and output.grad_fn is not None and id(output) not in given:
                output.grad_fn.register_prehook(partial(self._begin_backward, use))
                if state is not None:
                    state.last_recorded = unit
        return result

    def _look_ahead(self, state: _Forward, unit: UnitBuckets) -> None:
        self._release(state.ahead)
        state.ahead = None
        state.called.append(unit)
        step = len(state.called)
        if step < len(state.expected) and state.expected[step - 1] is unit:
            self._hold(state.expected[step])
            state.ahead = state.expected[step]

    def _begin_backward(self, use: _Use, _: Any) -> None:
        """Autograd runs the latest operation first, so the use that it was in before is over."""
        if use is self._backward:
            return
        self._hold(use.unit)
        self._leave()
        self._hold(use.earlier)
        self._backward = use
        self._show(use.unit)
        for bucket in use.unit.gradients:
            bucket.open()
        torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)

    def _leave(self) -> None:
        """One unit's reduction runs behind the next one's backward, so two gradient buffers are alive."""
        use, self._backward = self._backward, None
        if use is None:
            return
        self._collect()
        for bucket in use.unit.gradients:
            bucket.close(self._is_last())
        self._reducing = use.unit.gradients
        self._release(use.unit)
        self._release(use.earlier)

    def _end_backward(self) -> None:
        self._leave()
        self._collect()

    def _collect(self) -> None:
        reducing, self._reducing = self._reducing, []
        for bucket in reducing:
            bucket.collect()

    def _hold(self, unit: UnitBuckets | None) -> None:
        for bucket in unit.weights if unit else ():
            bucket.hold()

    def _show(self, unit: UnitBuckets) -> None:
        for bucket in unit.weights:
            bucket.show()

    def _release(self, unit: UnitBuckets | None) -> None:
        for bucket in unit.weights if unit else ():
            if bucket.users == 1 and bucket.gathered is not None:
                self._freed.add(bucket.gathered.untyped_storage())
            bucket.release()
