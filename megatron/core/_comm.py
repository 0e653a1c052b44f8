"""Every collective the library makes. A group of None, or of one rank, makes none."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.core._errors import RunError

Group: TypeAlias = dist.ProcessGroup | None
"""None is this rank alone, not torch's default of the whole world."""

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
# Renamed in torch 2.13, where the old names warn.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def world() -> Group:
    return dist.group.WORLD if dist.is_initialized() else None


def size(group: Group) -> int:
    return 1 if group is None else group.size()


def rank(group: Group) -> int:
    return 0 if group is None else group.rank()


def device(group: Group) -> torch.device:
    """Where a tensor has to live to take part in the group's collectives."""
    if group is not None and "nccl" in dist.get_backend(group):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def new_groups(partition: Sequence[Sequence[int]], timeout: timedelta) -> Group:
    """Create one group per list of ranks and return this rank's. Every rank must call this alike."""
    if not dist.is_initialized():
        return None
    group, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in partition], timeout=timeout)
    return group


def barrier(group: Group) -> None:
    if size(group) > 1:
        with _collective("barrier", group):
            dist.barrier(group)


def all_reduce(tensor: Tensor, group: Group, op: str = "sum") -> Tensor:
    """Reduce `tensor` in place and return it."""
    if not tensor.is_contiguous():
        raise ValueError("all_reduce needs a contiguous tensor: gloo reduces the wrong elements of a view")
    if size(group) > 1:
        with _collective("all-reduce", group):
            dist.all_reduce(tensor, _OPS[op], group)
    return tensor


def all_gather(tensor: Tensor, group: Group) -> Tensor:
    """Every rank's `tensor`, joined on dim 0. The gradient is reduce-scattered."""
    return tensor if size(group) == 1 else _AllGather.apply(tensor, group)


def reduce_scatter(tensor: Tensor, group: Group) -> Tensor:
    """This rank's slice on dim 0 of the sum over ranks. The gradient is all-gathered."""
    return tensor if size(group) == 1 else _ReduceScatter.apply(tensor, group)


def all_to_all(tensor: Tensor, send_rows: list[int], receive_rows: list[int], group: Group) -> Tensor:
    """Send `send_rows[r]` consecutive rows to rank r. The gradient travels back the same way."""
    return tensor if size(group) == 1 else _AllToAll.apply(tensor, send_rows, receive_rows, group)


def all_gather_objects(value: Any, group: Group) -> list[Any]:
    """Every rank's `value`. For set-up and reports, not for the step itself."""
    values = [value] * size(group)
    if size(group) > 1:
        with _collective("all-gather", group):
            dist.all_gather_object(values, value, group)
    return values


@contextmanager
def _collective(name: str, group: Group) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        assert group is not None
        raise RunError(
            f"{name} among ranks {dist.get_process_group_ranks(group)} failed. If another rank "
            f"reported an error, that is the cause. ({error})"
        ) from error


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        gathered = tensor.new_empty(size(group) * len(tensor), *tensor.shape[1:])
        with _collective("all-gather", group):
            _all_gather(gathered, tensor.contiguous(), group)
        return gathered

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return reduce_scatter(grad, ctx.group), None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        ranks = size(group)
        rows = len(tensor) // ranks
        if tensor.is_cpu:  # gloo's own reduce-scatter takes twice as long as this.
            parts = all_to_all(tensor, [rows] * ranks, [rows] * ranks, group)
            return parts.unflatten(0, (ranks, rows)).sum(0)
        total = tensor.new_empty(rows, *tensor.shape[1:])
        with _collective("reduce-scatter", group):
            _reduce_scatter(total, tensor.contiguous(), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_gather(grad, ctx.group), None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, send: list[int], receive: list[int], group: Group) -> Tensor:
        ctx.way_back = receive, send, group
        received = tensor.new_empty(sum(receive), *tensor.shape[1:])
        with _collective("all-to-all", group):
            dist.all_to_all_single(received, tensor.contiguous(), receive, send, group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return all_to_all(grad, *ctx.way_back), None, None, None
