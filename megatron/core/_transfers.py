"""Differentiable collectives. Each is a pair: one for the value, and one for its gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from megatron.core import _comm, _phases
from megatron.core._comm import Group, Pending
from megatron.core._errors import UserError

Start: TypeAlias = Callable[[Tensor, Group], Pending]


def share(tensor: Tensor, group: Group) -> Tensor:
    """The ranks use the same value differently: unchanged, and the gradient is summed."""
    return _blocking(tensor, group, _keep, _sum)


def total(tensor: Tensor, group: Group) -> Tensor:
    """The sum, which the ranks then use alike: the gradient is unchanged."""
    return _blocking(tensor, group, _sum, _keep)


def split(tensor: Tensor, group: Group, dim: int = 0) -> Tensor:
    """This rank's slice of a value that all ranks hold."""
    return _blocking(tensor, group, _own_slice, _comm.start_all_gather, dim)


def join(tensor: Tensor, group: Group, dim: int = 0) -> Tensor:
    """All slices, which the ranks then use alike: the gradient is sliced."""
    return _blocking(tensor, group, _comm.start_all_gather, _own_slice, dim)


def all_gather(tensor: Tensor, group: Group, dim: int = 0) -> Tensor:
    """All slices, which the ranks then use differently: the gradient is reduce-scattered."""
    return _blocking(tensor, group, _comm.start_all_gather, _comm.start_reduce_scatter, dim)


def reduce_scatter(tensor: Tensor, group: Group) -> Tensor:
    """This rank's slice of the sum."""
    return _blocking(tensor, group, _comm.start_reduce_scatter, _comm.start_all_gather)


def _blocking(tensor: Tensor, group: Group, forward: Start, backward: Start, dim: int = 0) -> Tensor:
    if _comm.size(group) == 1:
        return tensor
    if dim == 0:
        return Transfer(tensor, group, forward, backward).wait()
    return Transfer(tensor.movedim(dim, 0), group, forward, backward).wait().movedim(0, dim).contiguous()


def _keep(tensor: Tensor, _: Group) -> Pending:
    return Pending(lambda: tensor)


def _sum(tensor: Tensor, group: Group) -> Pending:
    return _comm.start_all_reduce(tensor.clone(memory_format=torch.contiguous_format), group)


def _own_slice(tensor: Tensor, group: Group) -> Pending:
    ranks = _comm.size(group)
    if len(tensor) % ranks:
        raise UserError(
            f"A length of {len(tensor)} cannot be split over {ranks} ranks; pad it to a multiple."
        )
    own = tensor.chunk(ranks)[_comm.rank(group)].clone()
    return Pending(lambda: own)


class Transfer:
    """A differentiable collective that overlaps whatever is computed before `wait`.

    In backward the roles swap: `wait` starts the gradient on its way, and the constructor waits for it.
    """

    def __init__(self, tensor: Tensor, group: Group, forward: Start, backward: Start) -> None:
        phase = _phases.current()
        self._route = _Route(group, forward, backward, phase if phase in ("dispatch", "combine") else None)
        self._ticket = _Depart.apply(tensor, self._route)

    @classmethod
    def all_to_all(
        cls, tensor: Tensor, send_rows: list[int], receive_rows: list[int], group: Group
    ) -> "Transfer":
        return cls(
            tensor,
            group,
            lambda rows, group: _comm.start_all_to_all(rows, send_rows, receive_rows, group),
            lambda grad, group: _comm.start_all_to_all(grad, receive_rows, send_rows, group),
        )

    def wait(self) -> Tensor:
        return _Arrive.apply(self._ticket, self._route)


@dataclass
class _Route:
    group: Group
    forward: Start
    backward: Start
    phase: str | None
    """The one to which the gradient's journey belongs too."""
    pending: Pending | None = None

    def depart(self, start: Start, tensor: Tensor) -> Tensor:
        """An empty tensor, which only links the two ends in the autograd graph."""
        with _phases.phase(self.phase):
            self.pending = start(tensor.detach(), self.group)
        return tensor.new_empty(0)

    def arrive(self) -> Tensor:
        pending, self.pending = self.pending, None
        assert pending is not None
        with _phases.phase(self.phase):
            return pending.wait()


class _Depart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        return route.depart(route.forward, tensor)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.route.arrive(), None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        return route.arrive()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.route.depart(ctx.route.backward, grad), None
