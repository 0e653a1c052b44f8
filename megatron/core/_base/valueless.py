"""Parameters that keep their identity, shape, dtype and device while they hold no values."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_PROPERTIES = (
    *("shape", "ndim", "dtype", "itemsize", "nbytes", "layout", "device", "is_cpu", "is_cuda", "is_meta"),
    *("is_sparse", "requires_grad", "is_leaf", "grad", "grad_fn"),
)
_METHODS = (
    *("__len__", "size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "get_device"),
    *("new_empty", "new_zeros", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook"),
)
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name).__set__ for name in ("requires_grad", "grad")),
    *(getattr(Tensor, name) for name in _METHODS),
    torch._has_compatible_shallow_copy_type,
}
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__

unguarded = torch._C.DisableTorchFunctionSubclass
"""Inside, a parameter without values reads as NaN."""


class _Valueless(nn.Parameter):
    """Its memory is a single NaN, so that nothing that slips past the guard can crash."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _NEED_NO_VALUES or (func == _SET_DATA and args[0] is args[1]):
            with unguarded():
                return func(*args, **kwargs)
        if func is Tensor.to:  # `Module.to` passes over all parameters, and mostly changes nothing.
            with unguarded():
                if func(*args, **kwargs) is args[0]:
                    return args[0]
        for value in tree_leaves((args, kwargs)):
            require_values(value)
        with unguarded():
            return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        require_values(self)
        return copy.deepcopy(self, memo)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Parameter of shape {tuple(self.shape)}, without its values"


def take_values(parameter: Tensor, on_use: Callable[[Tensor], None]) -> None:
    """Let go of its memory. Any use of its values then calls `on_use`, which must give them or raise."""
    usual_class, _ = vars(parameter).get("_valueless", (type(parameter), None))
    with unguarded():
        parameter.data = parameter.new_full((), math.nan).expand(parameter.shape)
    vars(parameter)["_valueless"] = usual_class, on_use
    parameter.__class__ = _Valueless


def give_values(parameter: Tensor, values: Tensor) -> None:
    parameter.__class__, _ = vars(parameter).pop("_valueless")
    parameter.data = values


def has_values(parameter: Tensor) -> bool:
    return not isinstance(parameter, _Valueless)


def require_values(value: object) -> None:
    """Have a parameter's `on_use` called, if it is without values."""
    if isinstance(value, _Valueless):
        _, on_use = vars(value)["_valueless"]
        on_use(value)


def without_values(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, on_use: Callable[[Tensor], None]
) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty((), dtype=dtype, device=device).expand(shape))
    take_values(parameter, on_use)
    return parameter
