"""What Python sees: a marked tensor says that it is on `cuda`, and a `device` argument may say so too."""

import copy
import threading
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import checkpoint

from megatron.core._base import valueless
from support.rehearsal import faults, memory, streams
from support.rehearsal.memory import HOST


class _Call(threading.local):
    """The Python call in progress. Below it, torch's C++ believes that everything is on the CPU."""

    function = None
    arguments = ()
    device = None
    """The one that the call names."""
    backward_device = None

    def implied_device(self):
        """Of a tensor that C++ makes from nothing, as in `at::zeros(sizes, x.options())`."""
        if self.function is None:
            return self.backward_device or HOST
        devices = map(memory.device_of, memory.tensors_in(self.arguments))
        return next((device for device in devices if device.type == "cuda"), HOST)


call = _Call()


def resolved(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", streams.current.index)
    return device


class Calls(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        outer = call.function, call.arguments, call.device
        call.function, call.arguments, call.device = function, (args, *kwargs.values()), None
        try:
            if function in _REPLACED:
                return _REPLACED[function](*args, **kwargs)
            if kwargs.get("device") is not None:
                call.device = resolved(kwargs["device"])
                kwargs = kwargs | {"device": HOST if call.device.type == "cuda" else call.device}
            if kwargs.get("pin_memory"):
                return memory.place(function(*args, **kwargs | {"pin_memory": False}), HOST)
            return function(*args, **kwargs)
        finally:
            call.function, call.arguments, call.device = outer


def install():
    Tensor.record_stream = lambda tensor, stream: memory.block_of(tensor).recorded.add(stream)
    _observe_backward()
    _observe_recomputation()
    _observe_deferred_weights()


def _observe_deferred_weights():
    """They get their values inside the call that first reads them, where the function mode is off."""
    require_values = valueless.require_values

    def observed(value):
        with _with_calls():
            require_values(value)

    valueless.require_values = observed


def _with_calls():
    is_on = any(isinstance(mode, Calls) for mode in _get_current_function_mode_stack())
    return nullcontext() if is_on else Calls()


def _observe_recomputation():
    """Torch notes each saved tensor's device from inside a call, where the function mode is off."""

    def describe(tensor):
        with memory.unobserved():
            return {"shape": tensor.shape, "dtype": tensor.dtype, "device": memory.device_of(tensor)}

    checkpoint._allowed_determinism_checks_to_fns["default"] = describe


def _observe_backward():
    """Torch turns a function mode off inside the calls that it sees, and `backward` is one of them."""
    run_backward = torch.autograd._engine_run_backward

    def observed(roots, *args, **kwargs):
        outer = call.function, call.backward_device
        with torch._C.DisableTorchFunction():
            # A root may also be an edge of the graph, which has no device.
            is_on_host = all(isinstance(root, Tensor) and not memory.on_gpu(root) for root in roots)
        call.function, call.backward_device = None, HOST if is_on_host else resolved("cuda")
        try:
            with _with_calls():
                return run_backward(roots, *args, **kwargs)
        finally:
            call.function, call.backward_device = outer

    torch.autograd._engine_run_backward = observed


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device, dtype, non_blocking, memory_format):
        ctx.origin = memory.device_of(tensor), tensor.dtype
        with memory.unobserved():
            result = torch.empty_like(tensor, dtype=dtype, memory_format=memory_format)
            if device.type == "cuda" or non_blocking:
                memory.place(result, device)
        return result.copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx, grad):
        return grad.to(*ctx.origin), None, None, None, None


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    source = memory.device_of(tensor)
    if args and isinstance(args[0], Tensor):
        device = memory.device_of(args[0])
    call.device = device = resolved(device or source)
    dtype, memory_format = dtype or tensor.dtype, memory_format or torch.preserve_format
    if device != source and "cuda" in (device.type, source.type) and "meta" not in (device.type, source.type):
        return _Transfer.apply(tensor, device, dtype, non_blocking, memory_format)
    real = HOST if device.type == "cuda" else device
    return tensor.to(real, dtype, copy=copy, memory_format=memory_format)


def _from_data(function):
    """`torch.tensor` and its like build on the host, and then copy."""

    def build(data, dtype=None, device=None, requires_grad=False, pin_memory=False):
        if isinstance(data, Tensor):
            is_copy = function is torch.tensor
            source = data.detach() if is_copy else data
            result = _to(source, device=device, dtype=dtype, copy=is_copy)
        else:
            for element in filter(memory.on_gpu, memory.tensors_in([data])):
                _read(element, "an element of a list")
            target = resolved(device or HOST)
            with memory.unobserved():
                result = function(data, dtype=dtype)
            result = memory.place(result, HOST) if pin_memory else _to(result, target)
        return result.requires_grad_() if requires_grad else result

    return build


def _new_tensor(tensor, data, dtype=None, device=None, **kwargs):
    return _REPLACED[torch.tensor](data, dtype or tensor.dtype, device or memory.device_of(tensor), **kwargs)


def _read(tensor, how):
    if memory.on_gpu(tensor):
        memory.launch(how, [tensor], [])
        streams.current_stream().synchronize(how)
    else:
        memory.use_on_host(how, [tensor], [])


def _tolist(tensor):
    _read(tensor, "tolist")
    with memory.unobserved():
        return tensor.tolist()


def _host_only(function):
    def convert(tensor, *args, **kwargs):
        if memory.on_gpu(tensor) and not kwargs.get("force"):
            faults.fail("numpy cannot take a device tensor")
        _read(tensor, "numpy")
        with memory.unobserved():
            return function(tensor, *args, **kwargs)

    return convert


def _repr(tensor, **kwargs):
    _read(tensor, "repr")
    with memory.unobserved():
        return f"{tensor!r} on {memory.device_of(tensor)}"


def _deepcopy(tensor, memo):
    with memory.unobserved():
        result = copy.deepcopy(tensor, memo)
        return memory.place(result, memory.device_of(tensor)) if memory.on_gpu(tensor) else result


def _pin(tensor):
    if memory.on_gpu(tensor):
        faults.fail("only host tensors can be pinned")
    return tensor if memory.block_of(tensor) else memory.place(tensor.clone(), HOST)


def _one_hot(indices, num_classes=-1):
    """The CPU's version reads the indices, to check them."""
    if memory.on_gpu(indices) and num_classes != -1:
        return indices.new_zeros(*indices.shape, num_classes).scatter_(-1, indices.unsqueeze(-1), 1)
    return F.one_hot(indices, num_classes)


_REPLACED = {
    Tensor.device.__get__: memory.device_of,
    Tensor.is_cuda.__get__: memory.on_gpu,
    Tensor.is_cpu.__get__: lambda tensor: memory.device_of(tensor).type == "cpu",
    Tensor.get_device: lambda tensor: memory.device_of(tensor).index if memory.on_gpu(tensor) else -1,
    Tensor.to: _to,
    Tensor.cpu: lambda tensor, **kwargs: _to(tensor, HOST, **kwargs),
    Tensor.cuda: lambda tensor, device="cuda", **kwargs: _to(tensor, resolved(device or "cuda"), **kwargs),
    Tensor.type_as: _to,
    torch.tensor: _from_data(torch.tensor),
    torch.as_tensor: _from_data(torch.as_tensor),
    Tensor.new_tensor: _new_tensor,
    Tensor.tolist: _tolist,
    Tensor.numpy: _host_only(Tensor.numpy),
    Tensor.__array__: _host_only(Tensor.__array__),
    Tensor.__repr__: _repr,
    Tensor.__deepcopy__: _deepcopy,
    Tensor.pin_memory: _pin,
    Tensor.is_pinned: lambda tensor: memory.block_of(tensor) is not None and not memory.on_gpu(tensor),
    F.one_hot: _one_hot,
    torch.device: torch.device,
    torch._C._nn._parse_to: torch._C._nn._parse_to,
}
