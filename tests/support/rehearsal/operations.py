"""Every operator that torch runs: where its results live, what it touches, and whether the host waits."""

from functools import cache

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from support.rehearsal import atomics, card, cuda_operators, faults, memory, streams
from support.rehearsal.calls import call
from support.rehearsal.memory import HOST

aten = torch.ops.aten
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_TAKE_ONLY_A_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_TOUCH_NO_VALUES = {"set_", "resize_", "_unsafe_view", "is_same_size", "is_set_to"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_HOST_SCALARS = {"fill", "fill_", "masked_fill", "masked_fill_", "index_fill", "index_fill_", "where"}


class Operations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """Guarding against the compiler would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return _run(operator, args, kwargs or {})


def _run(operator, args, kwargs):
    name = operator.overloadpacket.__name__
    if operator is aten.lift_fresh.default:
        return _lift(*args)
    if operator.is_view or name in _TOUCH_NO_VALUES or torch.Tag.inplace_view in operator.tags:
        return operator(*args, **kwargs)
    if operator is aten.copy_.default:
        return _copy(*args, **kwargs)
    inputs = memory.tensors_in((args, *kwargs.values()))
    writes = _written(operator, args, kwargs)
    device = _device_for(operator, inputs, kwargs)
    if name in _UNINITIALISED or name in _TAKE_ONLY_A_SHAPE:
        inputs = []
    if device.type != "cuda":
        memory.use_on_host(name, inputs, writes)
        return operator(*args, **kwargs)
    _require_one_device(operator, args, inputs, writes, device)
    with card.generator_for(operator, kwargs):
        result = _compute(operator, args, kwargs)
    given = {id(tensor) for tensor in inputs}
    new = [memory.place(tensor, device) for tensor in memory.tensors_in([result]) if id(tensor) not in given]
    if name in _UNINITIALISED:
        memory.fill_with_garbage(result)
        return result
    memory.launch(name, inputs, writes + new)
    if _makes_the_host_wait(operator, args, kwargs):
        streams.current_stream().synchronize(name)
    return result


def _compute(operator, args, kwargs):
    if stand_in := cuda_operators.STAND_INS.get(operator):
        return stand_in(*args, **kwargs)
    return atomics.in_random_order(operator, args, kwargs)


def _device_for(operator, inputs, kwargs):
    if call.function is not None and call.device is not None and kwargs.get("device") is not None:
        return call.device
    if not inputs:
        return call.implied_device() if kwargs.get("device") in (None, HOST) else kwargs["device"]
    devices = map(memory.device_of, inputs)
    return next((device for device in devices if device.type == "cuda"), HOST)


def _lift(tensor):
    """A Python value in an index expression. A list of indices is uploaded; a scalar stays on the host."""
    device = call.implied_device()
    if device.type == "cuda" and tensor.ndim:
        streams.current_stream().synchronize("an upload of a list")
        memory.place(tensor, device)
    return tensor


def _copy(target, source, non_blocking=False):
    if not isinstance(source, Tensor):
        source = torch.tensor(source)
    ends_on_gpu = memory.on_gpu(target) + memory.on_gpu(source)
    if ends_on_gpu == 0:
        memory.use_on_host("copy_", [source], [target])
        return target.copy_(source)
    memory.launch("copy_", [source], [target])
    is_pageable_download = memory.block_of(target) is None
    if ends_on_gpu == 1 and target.numel() and (not non_blocking or is_pageable_download):
        streams.current_stream().synchronize("an upload" if memory.on_gpu(target) else "a download")
    return target.copy_(source)


@cache
def _written_arguments(operator):
    arguments = enumerate(operator._schema.arguments)
    return [(at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write]


def _written(operator, args, kwargs):
    values = [args[at] if at < len(args) else kwargs.get(name) for at, name in _written_arguments(operator)]
    return memory.tensors_in(values)


def _require_one_device(operator, args, inputs, writes, device):
    name = operator.overloadpacket.__name__
    takes_scalars = torch.Tag.pointwise in operator.tags or name in _TAKE_HOST_SCALARS | _INDEXING
    for tensor in inputs:
        if memory.device_of(tensor) == device:
            continue
        is_read_on_host = not memory.on_gpu(tensor) and all(tensor is not other for other in writes)
        is_scalar = tensor.ndim == 0 and (takes_scalars or operator.namespace != "aten")
        is_index = name in _INDEXING and any(tensor is index for index in args[1])
        if not (is_read_on_host and (is_scalar or is_index)):
            faults.fail(f"{name} mixes a tensor on {memory.device_of(tensor)} with one on {device}")


def _makes_the_host_wait(operator, args, kwargs):
    name = operator.overloadpacket.__name__
    if name in _INDEXING:
        return _indexing_waits(name, *args)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "masked_scatter_backward":
        return True
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def _indexing_waits(name, tensor, indices, value=None, accumulate=False, unsafe=False):
    """A mask is turned into indices, and whatever is on the host is uploaded."""
    indices = memory.tensors_in(indices)
    has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
    has_host_value = value is not None and not memory.on_gpu(value)
    if has_mask and len(indices) == 1 and has_host_value and not accumulate:
        return not memory.on_gpu(indices[0])  # Torch calls masked_fill_ instead.
    return has_mask or has_host_value or not all(map(memory.on_gpu, indices))
