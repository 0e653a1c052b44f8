"""Differentiable collectives. Each is a pair: one for the value, and one for its gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from megatron.core._base import phases
from megatron.core._base.errors import UserError
from megatron.core._parallel import baton, comm, weight_pass
from megatron.core._parallel.comm import Group, Pending

Start: TypeAlias = Callable[..., Pending]
"""Launches a collective, given the tensors and then the group."""
_OWN_PHASES = "dispatch", "combine"


def share(tensor: Tensor, group: Group) -> Tensor:
    """Pass on a value that the ranks then use differently: its gradient is summed."""
    return _blocking(tensor, group, _keep, _sum)


def total(tensor: Tensor, group: Group) -> Tensor:
    """Sum a value that the ranks then use alike: its gradient is unchanged."""
    return _blocking(tensor, group, _sum, _keep)


def split(tensor: Tensor, group: Group, dim: int = 0) -> Tensor:
    """Keep this rank's slice of a value that all ranks hold."""
    return _blocking(tensor, group, _own_slice, comm.start_all_gather, dim)


def join(tensor: Tensor, group: Group, dim: int = 0) -> Tensor:
    """Join slices that the ranks then use alike: the gradient is sliced."""
    return _blocking(tensor, group, comm.start_all_gather, _own_slice, dim)


def all_gather(tensor: Tensor, group: Group, dim: int = 0) -> Tensor:
    """Join slices that the ranks then use differently: the gradient is reduce-scattered."""
    return _blocking(tensor, group, comm.start_all_gather, comm.start_reduce_scatter, dim)


def reduce_scatter(tensor: Tensor, group: Group) -> Tensor:
    """Sum over the ranks, and keep this rank's slice."""
    return _blocking(tensor, group, comm.start_reduce_scatter, comm.start_all_gather)


def _blocking(tensor: Tensor, group: Group, forward: Start, backward: Start, dim: int = 0) -> Tensor:
    if comm.size(group) == 1:
        return tensor
    if dim == 0:
        return Transfer(tensor, group, forward, backward, overlaps=False).wait()
    result = Transfer(tensor.movedim(dim, 0), group, forward, backward, overlaps=False).wait()
    return result.movedim(0, dim).contiguous()


def _keep(tensor: Tensor, _: Group) -> Pending:
    return Pending(lambda: tensor)


def _sum(tensor: Tensor, group: Group) -> Pending:
    return comm.start_all_reduce(tensor.clone(memory_format=torch.contiguous_format), group)


def _own_slice(tensor: Tensor, group: Group) -> Pending:
    ranks = comm.size(group)
    if len(tensor) % ranks:
        raise UserError(
            f"A length of {len(tensor)} cannot be split over {ranks} ranks; pad it to a multiple."
        )
    own = tensor.chunk(ranks)[comm.rank(group)].clone()
    return Pending(lambda: own)


class Transfer:
    """A differentiable collective that overlaps whatever is computed before `wait`.

    In backward the roles swap: `wait` starts the gradient on its way, and the constructor waits for it.
    Several tensors may travel together. `forward` and `backward` then take them all, followed by the group,
    and their results are tuples.

    If it `overlaps`, the wait in either direction first runs any delayed weight gradients, and then gives a
    paired pass its turn. All ranks of a pipeline stage must therefore make the same such transfers.
    """

    def __init__(
        self,
        tensors: Tensor | tuple[Tensor, ...],
        group: Group,
        forward: Start,
        backward: Start,
        overlaps: bool = True,
    ) -> None:
        phase = phases.current()
        self._route = _Route(group, forward, backward, phase if phase in _OWN_PHASES else None, overlaps)
        self._ticket = _Depart.apply(self._route, *_as_tuple(tensors))

    def wait(self) -> Any:
        return _Arrive.apply(self._route, self._ticket)


def _as_tuple(tensors: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tensors if isinstance(tensors, tuple) else (tensors,)


@dataclass
class _Route:
    group: Group
    forward: Start
    backward: Start
    phase: str | None
    """The one to which the gradient's journey belongs too."""
    overlaps: bool
    pending: Pending | None = None

    @property
    def _is_hidden(self) -> bool:
        if not self.overlaps or torch.compiler.is_compiling():
            return False
        return baton.is_shared() or weight_pass.fills_waits()

    def depart(self, start: Start, tensors: tuple[Tensor, ...]) -> Tensor:
        """Start the collective. The result is empty, and only links the two ends in the autograd graph."""
        with phases.phase(self.phase), phases.timing_flights(self._is_hidden):
            self.pending = start(*(tensor.detach() for tensor in tensors), self.group)
        if self._is_hidden:
            baton.note_a_transfer()
        return tensors[0].new_empty(0)

    def arrive(self) -> Tensor | tuple[Tensor, ...]:
        pending, self.pending = self.pending, None
        assert pending is not None
        if self._is_hidden:
            weight_pass.fill_a_wait()
            baton.hand_over()
        with phases.phase(self.phase):
            return pending.wait()


class _Depart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, *tensors: Tensor) -> Tensor:
        ctx.route = route
        return route.depart(route.forward, tensors)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_as_tuple(ctx.route.arrive())


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, _: Tensor) -> Tensor | tuple[Tensor, ...]:
        ctx.route = route
        return route.arrive()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        return None, ctx.route.depart(ctx.route.backward, grads)
