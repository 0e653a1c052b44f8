"""Stands for NCCL, around gloo. Every group is NCCL's, unless it was asked for as gloo's.

A call blocks until its peers make theirs, as kernels in one hardware queue would. Its result counts as
written by the group's own stream, until `wait`. A call that fails raises nothing: the process aborts when the
group's timeout is over, as under torchrun.
"""

import inspect
import os
import resource
import sys
import time
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from support.rehearsal import faults, memory, streams
from support.rehearsal.ledger import Ledger, describe, name_of

_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_COLLECTIVES = {
    "allreduce": "all-reduce",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "allgather": "all-gather",
    "all_gather_single": "all-gather",
    "_allgather_base": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "reduce_scatter_single": "reduce-scatter",
    "_reduce_scatter_base": "reduce-scatter",
    "all_to_all_single": "all-to-all",
    "alltoall_base": "all-to-all",
    "gather": "gather",
    "scatter": "scatter",
    "barrier": "barrier",
}
_IN_PLACE = "all-reduce", "broadcast", "reduce"
_CALLBACKS = streams.Stream(name="the stream of callbacks")


class Work:
    """`wait` makes the current stream wait, not the host. The tensors live until then, as in torch."""

    def __init__(self, held, stream, tensors):
        self._held, self._end = held, stream.record_event()
        held[self] = tensors

    def wait(self, timeout=None):
        self._end.wait()
        self._held.pop(self, None)
        return True

    def is_completed(self):
        return self._end.query()

    def get_future(self):
        return self

    def add_done_callback(self, callback):
        """As a CUDA future does: at once, on another stream that waits for the collective."""
        with _CALLBACKS:
            self._end.wait()
            callback(self)


class Nccl:
    """Every rank makes one on the same `folder`, and calls `finish` after its last collective."""

    def __init__(self, folder):
        self._ledger, self._gloo_groups, self._streams, self._held = Ledger(folder), set(), {}, {}
        self._real = {
            name: getattr(dist.ProcessGroup, name, None) for name in (*_COLLECTIVES, "send", "recv")
        }
        for name in filter(self._real.get, _COLLECTIVES):
            setattr(dist.ProcessGroup, name, _method(partial(self._collective, name)))
        for name in ("send", "recv"):
            setattr(dist.ProcessGroup, name, _method(partial(self._transfer, name)))
        _replace("init_process_group", partial(self._make_group, dist.init_process_group))
        _replace("new_group", partial(self._make_group, dist.new_group))
        _replace("batch_isend_irecv", self._batch_isend_irecv)
        _replace("get_backend", lambda group=None: "nccl" if self._is_nccl(group) else "gloo")
        c10d._get_object_coll_device = lambda group=None: "cuda" if self._is_nccl(group) else "cpu"

    def finish(self):
        self._ledger.close()

    def _is_nccl(self, group):
        return (group or dist.group.WORLD) not in self._gloo_groups

    def _make_group(self, make, *args, **kwargs):
        call = inspect.signature(make).bind(*args, **kwargs)
        asked, call.arguments["backend"] = call.arguments.get("backend"), "gloo"
        call.arguments.pop("device_id", None)
        inherits_gloo = asked is None and not self._is_nccl(None)
        group = make(*call.args, **call.kwargs)
        if asked == "gloo" or inherits_gloo:
            self._gloo_groups.add(dist.group.WORLD if group is None else group)
        return group

    def _collective(self, method, group, *args, **kwargs):
        name, real = _COLLECTIVES[method], self._real[method]
        with memory.unobserved():
            tensors = memory.tensors_in(args)
            self._check(name, group, tensors)
            if not self._is_nccl(group):
                return real(group, *args, **kwargs)
            writes = memory.tensors_in(args[:1])
            reads = writes if name in _IN_PLACE else tensors[len(writes) :]
            self._agree_on_collective(name, group, args)
            if name not in _IN_PLACE and args and torch.is_tensor(args[1]):
                result, given = args[:2]
                args = result, given.clone(), *args[2:]  # gloo has no in-place forms.
                if _is_in_place(name, group, result, given) and name == "reduce-scatter":
                    memory.fill_with_garbage(given.data)  # `_comm` leaves the other slices undefined.
            work = self._run(name, group, reads, writes, lambda: [real(group, *args, **kwargs)])
            if name == "barrier":
                work.wait()
                streams.current_stream().synchronize("barrier")
            return work

    def _transfer(self, method, group, tensors, peer, tag):
        return self._transfers(group, [(method, tensors[0], peer)])[0]

    def _batch_isend_irecv(self, operations):
        group = operations[0].group or dist.group.WORLD
        is_first = self._is_nccl(group) and group not in self._streams
        if is_first and group.size() > 2 and not _goes_round_a_ring(operations, group):
            faults.fail(f"the first operation on {name_of(group)} must involve all its ranks")
        methods = {dist.isend: "send", dist.irecv: "recv"}
        return self._transfers(
            group, [(methods[each.op], each.tensor, each.group_peer) for each in operations]
        )

    def _transfers(self, group, transfers):
        def start():
            return [self._real[method](group, [tensor], peer, 0) for method, tensor, peer in transfers]

        with memory.unobserved():
            self._check("send or receive", group, [tensor for _, tensor, _ in transfers])
            if not self._is_nccl(group):
                return start()
            for method, tensor, peer in transfers:
                source, target = (group.rank(), peer) if method == "send" else (peer, group.rank())
                earlier = self._ledger.entries[_pair(dist.get_global_rank(group, peer))]
                entry = f"{describe(tensor)} after {earlier} collectives of both"
                self._agree(f"{name_of(group)}, from {source} to {target}", entry)
            reads = [tensor for method, tensor, _ in transfers if method == "send"]
            writes = [tensor for method, tensor, _ in transfers if method == "recv"]
            return [self._run("send or receive", group, reads, writes, start)]

    def _check(self, name, group, tensors):
        if not self._is_nccl(group):
            if any(map(memory.on_gpu, tensors)):
                faults.fail(f"a device tensor in gloo's {name}")
            return
        own = int(os.environ.get("LOCAL_RANK", 0))
        for tensor in tensors:
            if not memory.on_gpu(tensor):
                faults.fail(f"a host tensor in NCCL's {name}")
            if memory.device_of(tensor).index != own:
                faults.fail(f"NCCL's {name} gets a tensor on {memory.device_of(tensor)}, another rank's card")
            if not tensor.is_contiguous():
                faults.fail(f"NCCL's {name} takes only contiguous tensors")
            if not tensor.is_floating_point() and tensor.dtype not in _DTYPES:
                faults.fail(f"NCCL's {name} does not take {tensor.dtype}")

    def _agree_on_collective(self, name, group, args):
        """Two ranks must agree on the order of all the collectives that they share, in whatever groups."""
        if name == "all-to-all":
            received, sent, receive_rows, send_rows = args[:4]
            what = f"{sent.dtype} and {received.dtype}"
        else:
            what = ", ".join(map(describe, memory.tensors_in(args[:1] if name != "gather" else args[1:2])))
        if args and hasattr(args[-1], "reduceOp"):
            what += f" ({args[-1].reduceOp.op})"
        if args and hasattr(args[-1], "rootRank"):
            what += f" with root {args[-1].rootRank}"
        for peer, rank in enumerate(dist.get_process_group_ranks(group)):
            if peer == group.rank():
                continue
            self._agree(_pair(rank), f"{name} of {what} in {name_of(group)}")
            if name == "all-to-all":
                channel = f"{name_of(group)}, all-to-all from"
                self._agree(f"{channel} {group.rank()} to {peer}", _share(sent, send_rows, peer, group))
                self._agree(
                    f"{channel} {peer} to {group.rank()}", _share(received, receive_rows, peer, group)
                )

    def _agree(self, channel, entry):
        try:
            self._ledger.agree(channel, entry)
        except AssertionError as disagreement:
            faults.fail(str(disagreement))

    def _run(self, name, group, reads, writes, start):
        if group not in self._streams:
            self._streams[group] = streams.Stream(name=f"NCCL's stream of {name_of(group)}")
        stream = self._streams[group]
        stream.wait_stream(streams.current_stream())
        memory.launch(name, reads, writes, stream)
        timeout = group._get_backend(memory.HOST).options._timeout
        deadline = time.monotonic() + timeout.total_seconds()
        try:
            for work in start():
                work.wait()
        except RuntimeError as error:
            time.sleep(max(deadline - time.monotonic(), 0))
            _abort(f"NCCL's {name} in {name_of(group)} timed out after {timeout}. ({error})")
        return Work(self._held, stream, reads + writes)


def _goes_round_a_ring(operations, group):
    """All ranks then take part: the last to do anything else would fail this test itself."""
    after, before = ((group.rank() + step) % group.size() for step in (1, -1))
    return {(each.op, each.group_peer) for each in operations} == {(dist.isend, after), (dist.irecv, before)}


def _abort(message):
    print(message, file=sys.__stderr__, flush=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def _method(function):
    return lambda group, *args, **kwargs: function(group, *args, **kwargs)


def _replace(name, function):
    setattr(dist, name, function)
    setattr(c10d, name, function)


def _pair(peer):
    return "ranks {} and {}".format(*sorted([dist.get_rank(), peer]))


def _share(tensor, rows, peer, group):
    count = rows[peer] if rows else len(tensor) // group.size()
    return f"{count} rows of {list(tensor.shape[1:])}"


def _is_in_place(name, group, result, given):
    """NCCL works in place only if the smaller tensor is this rank's slice of the larger."""
    (start, end), (other_start, other_end) = memory.span_of(result), memory.span_of(given)
    overlap = memory.block_of(result) is memory.block_of(given) and start < other_end and other_start < end
    if overlap:
        part, whole = sorted([result, given], key=torch.numel)
        if name == "all-to-all" or part.data_ptr() != whole.data_ptr() + group.rank() * part.nbytes:
            faults.fail(f"the input and the result of NCCL's {name} overlap")
    return overlap
