"""Stands for `torch.cuda.CUDAGraph`.

A capture records the device's operations, Triton's launches and the collectives, each with the addresses of
its tensors and with its Python numbers as they were. It sends nothing, changes no memory that existed before,
and leaves garbage in new memory. A replay runs the record, and none of the Python around it.
"""

import threading
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from support.rehearsal import faults, memory, nccl, operations, streams, waits

_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}


class _State(threading.local):
    graph = None
    """The one that this thread is capturing."""
    sync_debug_mode = 0


_state = _State()


class _Memory:
    """A storage that a graph uses. The graph owns it only if the capture allocated it."""

    def __init__(self, storage, is_new):
        self.original, self.is_new = StorageWeakRef(storage), is_new
        self.storage = storage
        if not is_new:
            address = storage.data_ptr(), storage.device, storage.nbytes()
            self.storage = torch._C._construct_storage_from_data_pointer(*address)
            self.storage._block = storage._block
        self.bytes = torch.empty(0, dtype=torch.uint8).set_(self.storage)
        self.before_the_capture = None if is_new else self.bytes.clone()


class Graph:
    replays = 0
    """Of all graphs in this process."""

    def __init__(self):
        self.nodes = []
        self.unjoined = set()
        self._memories = {}

    def replay(self):
        Graph.replays += 1
        if any(each.original.expired() for each in self._memories.values()):
            faults.fail("a replay uses memory that has been freed")
        with memory.unobserved():
            outside = [each.bytes for each in self._memories.values() if not each.is_new]
            before = [whole.clone() for whole in outside]
            memory.launch("a CUDA graph", outside, [])
            for node in self.nodes:
                node()
            changed = [whole for whole, copy in zip(outside, before, strict=True) if not whole.equal(copy)]
            memory.launch("a CUDA graph", [], changed)

    def addresses(self, values, is_new=False):
        """`values`, with plain aliases for its tensors."""
        with memory.unobserved():
            return tree_map_only(torch.Tensor, partial(self._alias, is_new=is_new), values)

    def _alias(self, tensor, is_new):
        if memory.block_of(tensor) is None:
            return tensor.detach().clone()  # A host scalar becomes an argument of the kernel.
        storage = tensor.untyped_storage()
        if storage._cdata not in self._memories:
            self._memories[storage._cdata] = _Memory(storage, is_new)
        place = self._memories[storage._cdata].storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(*place)

    def undo(self):
        with memory.unobserved():
            for each in self._memories.values():
                if each.is_new:
                    each.bytes.fill_(255)
                elif not each.original.expired():
                    each.bytes.copy_(each.before_the_capture)


class _Recording(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return _record(_state.graph, operator, args, kwargs or {})


def _record(graph, operator, args, kwargs):
    """The operation also runs, since later ones on a CPU need valid indices."""
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return operator(*args, **kwargs)
    if kwargs.get("generator") is not None:
        raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")
    if operator is torch.ops.aten.copy_.default and _is_pageable_transfer(*args[:2]):
        raise RuntimeError("Cannot copy between CPU and CUDA tensors during capture, unless pinned.")
    is_kernel = operator.overloadpacket.__name__ not in _NO_KERNEL
    inputs = graph.addresses((args, kwargs)) if is_kernel else None
    result = operator(*args, **kwargs)
    if any(map(memory.on_gpu, memory.tensors_in([args, result]))):
        is_new = operator is not torch.ops.aten._unsafe_view.default
        outputs = graph.addresses(memory.tensors_in([result]), is_new)
        if is_kernel:
            graph.nodes.append(partial(_run_again, operator, *inputs, outputs))
    return result


def _is_pageable_transfer(*ends):
    tensors = memory.tensors_in(ends)
    return any(map(memory.on_gpu, tensors)) and any(memory.block_of(end) is None for end in tensors)


def _run_again(operator, args, kwargs, outputs):
    results = memory.tensors_in([operations._compute(operator, args, kwargs)])
    for output, result in zip(outputs, results, strict=True):
        if output.data_ptr() != result.data_ptr():
            output.copy_(result)


@contextmanager
def _capturing(graph, capture_error_mode="global"):
    streams.synchronize()
    _state.graph = graph
    try:
        with _Recording():
            yield
    finally:
        _state.graph = None
        graph.undo()
    if graph.unjoined:
        faults.fail("a capture ends with a collective that was never waited for")


class _CapturedWork:
    def __init__(self, graph):
        self._graph = graph
        graph.unjoined.add(self)

    def wait(self, timeout=None):
        self._graph.unjoined.discard(self)
        return True


def _record_launches(kernel_class):
    run = kernel_class.run

    def recorded(*args, **kwargs):
        if graph := _state.graph:
            held_args, held_kwargs = graph.addresses((args, kwargs))
            graph.nodes.append(partial(run, *held_args, **held_kwargs))
        return run(*args, **kwargs)

    kernel_class.run = recorded


def _record_collectives(collective):
    def recorded(self, method, group, *args, **kwargs):
        if not (graph := _state.graph):
            return collective(self, method, group, *args, **kwargs)
        held = graph.addresses(args)
        graph.nodes.append(lambda: collective(self, method, group, *held, **kwargs).wait())
        _stand_for_results(held[:1])
        return _CapturedWork(graph)

    return recorded


def _record_transfers(transfer):
    def recorded(self, group, transfers):
        if not (graph := _state.graph):
            return transfer(self, group, transfers)
        held = graph.addresses(transfers)
        graph.nodes.append(lambda: [work.wait() for work in transfer(self, group, held)])
        _stand_for_results([tensor for method, tensor, _ in held if method == "recv"])
        return [_CapturedWork(graph)]

    return recorded


def _stand_for_results(results):
    with memory.unobserved():
        for tensor in memory.tensors_in(results):
            tensor.fill_(1)


def _refuse_waits(note):
    def checked(why):
        if _state.sync_debug_mode == "error":
            raise RuntimeError(f"called a synchronizing CUDA operation: {why}")
        if _state.graph:
            faults.fail(f"{why} makes the host wait during a capture")
        note(why)

    return checked


def _refuse_timing(record):
    def checked(event, stream=None):
        if _state.graph and event._is_timed:
            faults.fail("a timing event is recorded during a capture, so it can never be read")
        record(event, stream)

    return checked


def install():
    """After the stand-ins for the card and for Triton's launches."""
    vars(torch.cuda).update(
        CUDAGraph=Graph,
        graph=_capturing,
        is_current_stream_capturing=lambda: _state.graph is not None,
        get_sync_debug_mode=lambda: _state.sync_debug_mode,
        set_sync_debug_mode=partial(setattr, _state, "sync_debug_mode"),
    )
    waits.note = _refuse_waits(waits.note)
    streams.Event.record = _refuse_timing(streams.Event.record)
    nccl.Nccl._collective = _record_collectives(nccl.Nccl._collective)
    nccl.Nccl._transfers = _record_transfers(nccl.Nccl._transfers)
    with suppress(ImportError):
        from triton.runtime.interpreter import InterpretedFunction

        _record_launches(InterpretedFunction)
