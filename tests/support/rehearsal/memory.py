"""Which storages are device memory or pinned, and which streams have used them.

The mark is an attribute of the storage, so views, `.data` and saved tensors share it, and it ends with the
memory. Call these functions inside `unobserved()`.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

from support.rehearsal import faults, streams

HOST = torch.device("cpu")


@contextmanager
def unobserved():
    """Torch as it really is, with every tensor on the CPU."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


class Block:
    """One allocation of device memory, or of pinned host memory."""

    def __init__(self, device):
        self.device = device
        self.owner = streams.current_stream()
        self.recorded = set()
        """The streams given to `record_stream`."""
        self._uses = {}
        """By stream, the last tick and operation for each (first byte, end, whether it wrote)."""

    def use(self, stream, tick, span, writes, operation):
        with streams.LOCK:
            self._require_order(stream, span, writes, operation)
            self._uses.setdefault(stream, {})[*span, writes] = tick, operation

    def use_on_host(self, span, writes, operation):
        with streams.LOCK:
            self._require_order(None, span, writes, operation)

    def _require_order(self, stream, span, writes, operation):
        for other, (start, end, wrote), earlier in self._unfinished(stream):
            if (writes or wrote) and start < span[1] and span[0] < end:
                faults.fail(
                    f"{operation} on {stream.name if stream else 'the host'} "
                    f"{'writes' if writes else 'reads'} memory that {earlier} on {other.name} "
                    f"{'writes' if wrote else 'reads'}, with no wait between them"
                )

    def _unfinished(self, stream):
        """The uses that `stream`, or the host if None, has not waited for."""
        has_seen = stream.comes_after if stream else streams.host_has_seen
        for other, uses in self._uses.items():
            if other is not stream:
                yield from (
                    (other, use, name) for use, (tick, name) in uses.items() if not has_seen(other, tick)
                )

    def __del__(self):
        """Torch's allocator hands device memory to its own stream again at once. Pinned memory waits."""
        if self.device.type == "cpu":
            return
        for other, _, operation in self._unfinished(self.owner):
            if other not in self.recorded:
                faults.note(
                    f"memory of {self.owner.name} is freed while {operation} on {other.name} may use it, "
                    "with no wait between them and no record_stream"
                )
                return


def _storage(tensor):
    with torch._C.DisableTorchFunctionSubclass():  # A parameter without values is on a device too.
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def block_of(tensor):
    return getattr(_storage(tensor), "_block", None)


def device_of(tensor):
    block = block_of(tensor)
    return block.device if block else tensor.device


def on_gpu(tensor):
    return device_of(tensor).type == "cuda"


def place(tensor, device):
    """Mark new memory. With `HOST` it becomes pinned."""
    if tensor.is_cpu and block_of(tensor) is None:
        _storage(tensor)._block = Block(device)
    return tensor


def span_of(tensor):
    """The bytes from the tensor's first element to its last."""
    start = tensor.storage_offset()
    length = tensor.numel()
    if length and not tensor.is_contiguous():
        length = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start * tensor.itemsize, (start + length) * tensor.itemsize


def launch(operation, reads, writes, stream=None):
    """Note one kernel, and fail if it races with another stream's."""
    stream = stream or streams.current_stream()
    tick = stream.launch()
    for tensors, is_written in ((reads, False), (writes, True)):
        for tensor in tensors:
            if block := block_of(tensor):
                block.use(stream, tick, span_of(tensor), is_written, operation)


def use_on_host(operation, reads, writes):
    """Pinned memory may still be the source or the target of a copy."""
    for tensors, is_written in ((reads, False), (writes, True)):
        for tensor in tensors:
            if block := block_of(tensor):
                block.use_on_host(span_of(tensor), is_written, operation)


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def fill_with_garbage(tensor):
    """New device memory holds whatever was there before."""
    if tensor.is_floating_point():
        tensor.fill_(torch.nan)
    elif tensor.dtype in (torch.int32, torch.int64):
        tensor.fill_(-12345)
