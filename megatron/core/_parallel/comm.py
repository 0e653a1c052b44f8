"""Every collective the library makes. A group of None, or of one rank, makes none.

`start_x` launches a collective and returns at once; `x` also waits for it. Gathers, scatters and
all-to-alls work on dim 0. The differentiable forms are in `transfers`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.core._base import phases
from megatron.core._base.errors import RunError

Group: TypeAlias = dist.ProcessGroup | None
"""None is this rank alone, not torch's default of the whole world."""

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
# Renamed in torch 2.13, where the old names warn.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class CollectiveError(RunError):
    """Another rank has failed, gone or not come in time."""


def world() -> Group:
    return dist.group.WORLD if dist.is_initialized() else None


def size(group: Group) -> int:
    return 1 if group is None else group.size()


def rank(group: Group) -> int:
    return 0 if group is None else group.rank()


def members(group: Group) -> list[int]:
    """List the group's ranks in the world."""
    return [rank(world())] if group is None else dist.get_process_group_ranks(group)


def device(group: Group) -> torch.device:
    """Return where a tensor has to live to take part in the group's collectives."""
    if group is not None and "nccl" in dist.get_backend(group):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def new_groups(partition: Sequence[Sequence[int]], timeout: timedelta, backend: str | None = None) -> Group:
    """Create one group per list of ranks and return this rank's. Every rank must call this alike."""
    if not dist.is_initialized():
        return None
    group, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in partition], timeout, backend)
    return group


def destroy(group: Group) -> None:
    """Free a group that `new_groups` made. All its ranks must call this."""
    if group is not None:
        dist.destroy_process_group(group)


class Pending:
    """A collective in flight. Leave its input unchanged and its result unread until `wait`."""

    def __init__(
        self, result: Callable[[], Any], call: phases.Call | None = None, works: Sequence[Any] = ()
    ) -> None:
        self._result = result
        self._call = call
        self._works = list(works)

    def wait(self) -> Any:
        """Wait for the result, for at most the group's timeout, and return it."""
        works, self._works = self._works, []
        if self._call and works:
            with _collective(self._call):
                for work in works:
                    work.wait()
        return self._result()


def start_all_reduce(tensor: Tensor, group: Group, op: str = "sum") -> Pending:
    """Start reducing `tensor` in place."""
    _require_contiguous(tensor)
    return _start("all-reduce", group, lambda: tensor, dist.all_reduce, tensor, _OPS[op])


def start_all_gather(tensor: Tensor, group: Group, out: Tensor | None = None) -> Pending:
    """Start joining the ranks' tensors. `tensor` may be this rank's slice of `out`."""
    if size(group) == 1:
        return Pending(lambda: tensor)
    gathered = tensor.new_empty(size(group) * len(tensor), *tensor.shape[1:]) if out is None else out
    return _start("all-gather", group, lambda: gathered, _all_gather, gathered, tensor.contiguous())


def start_reduce_scatter(tensor: Tensor, group: Group, in_place: bool = False) -> Pending:
    """Start summing the ranks' tensors, of which each rank gets a slice.

    `in_place` leaves the result in this rank's slice of `tensor`, and the other slices undefined.
    """
    if size(group) == 1:
        return Pending(lambda: tensor)
    parts = tensor.contiguous().unflatten(0, (size(group), -1))
    whole, own = parts.flatten(0, 1), parts[rank(group)]
    if not tensor.is_cpu:
        total = own if in_place else torch.empty_like(own)
        return _start("reduce-scatter", group, lambda: total, _reduce_scatter, total, whole)
    # gloo's own reduce-scatter is slower than either of these.
    if in_place:
        return _start("reduce-scatter", group, lambda: own, dist.all_reduce, whole)
    received = torch.empty_like(parts)
    return _start("reduce-scatter", group, lambda: received.sum(0), dist.all_to_all_single, received, parts)


def start_all_to_all(tensor: Tensor, send_rows: list[int], receive_rows: list[int], group: Group) -> Pending:
    """Send `send_rows[r]` consecutive rows to rank r."""
    if size(group) == 1:
        return Pending(lambda: tensor)
    received = tensor.new_empty(sum(receive_rows), *tensor.shape[1:])
    sent = tensor.contiguous()
    return _start(
        "all-to-all", group, lambda: received, dist.all_to_all_single, received, sent, receive_rows, send_rows
    )


def start_point_to_point(sends: dict[int, Tensor], receives: dict[int, Tensor], group: Group) -> Pending:
    """Launch one batch of transfers, each keyed by the peer's rank in `group`. The result is `receives`."""
    peers = members(group)
    operations = [dist.P2POp(dist.isend, t.contiguous(), peers[peer], group) for peer, t in sends.items()]
    operations += [dist.P2POp(dist.irecv, t, peers[peer], group) for peer, t in receives.items()]
    with _collective(call := phases.Call("send or receive", group)):
        return Pending(lambda: receives, call, dist.batch_isend_irecv(operations))


def barrier(group: Group) -> None:
    if size(group) > 1:
        with _collective(phases.launch("barrier", group)):
            dist.barrier(group)


def broadcast(tensor: Tensor, group: Group, source: int = 0) -> None:
    """Overwrite `tensor` with that of the group's rank `source`."""
    _require_contiguous(tensor)
    _start("broadcast", group, lambda: None, dist.broadcast, tensor, members(group)[source]).wait()


def all_reduce(tensor: Tensor, group: Group, op: str = "sum") -> Tensor:
    """Reduce `tensor` in place and return it."""
    return start_all_reduce(tensor, group, op).wait()


def all_gather(tensor: Tensor, group: Group) -> Tensor:
    return start_all_gather(tensor, group).wait()


def all_gather_objects(value: Any, group: Group) -> list[Any]:
    """Gather every rank's `value`. This is for set-up and reports, not for the step itself."""
    values = [value] * size(group)
    if size(group) > 1:
        with _collective(phases.launch("all-gather", group)):
            dist.all_gather_object(values, value, group)
    return values


def all_gather_lines(line: str, group: Group) -> list[str]:
    """Gather a line of text before the ranks have chosen their GPUs. For NCCL it goes through the store."""
    if size(group) == 1 or "nccl" not in dist.get_backend(group):
        return all_gather_objects(line, group)
    store = dist.PrefixStore("lines", group.get_group_store())  # type: ignore[union-attr]
    with _collective(phases.Call("all-gather", group)):
        turn = store.add(f"turns/{rank(group)}", 1)
        store.set(f"{turn}/{rank(group)}", line)
        if rank(group) == 0:
            lines = store.multi_get([f"{turn}/{other}" for other in range(size(group))])
            store.set(f"{turn}/all", "\n".join(text.decode() for text in lines))
        return store.get(f"{turn}/all").decode().split("\n")


def _start(
    name: str, group: Group, result: Callable[[], Any], collective: Callable[..., Any], *arguments: Any
) -> Pending:
    """Launch `collective(*arguments)`. `result` gives what `wait` returns once it is over."""
    if size(group) == 1:
        return Pending(result)
    with _collective(call := phases.launch(name, group)):
        work = collective(*arguments, group=group, async_op=True)
        phases.time_flight(work)
        return Pending(result, call, [work])


def _require_contiguous(tensor: Tensor) -> None:
    if not tensor.is_contiguous():
        raise ValueError("an in-place collective needs a contiguous tensor: gloo misreads a strided view")


@contextmanager
def _collective(call: phases.Call) -> Iterator[None]:
    try:
        with phases.phase(None, call):
            yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CollectiveError(
            f"{call.name} among ranks {members(call.group)} failed. If another rank reported an error, "
            f"that is the cause. ({error})"
        ) from error
