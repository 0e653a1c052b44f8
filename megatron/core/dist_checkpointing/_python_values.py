"""Python's, NumPy's and torch's own kinds of value as plain data, for trainers that save their settings.

Each is stored as the name of its kind and its content. Reading one runs no code that the checkpoint chose.
"""

import base64
import enum
import importlib
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOST_BYTES = 2**24
_NUMERIC_KINDS = "biufc"
_OWN_ENUMS = ("megatron.core.enums", "megatron.core.transformer.enums")
_TORCH_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}


def take_apart(value: Any) -> tuple[str, Any]:
    """Give the kind of `value` and its content, which may hold further values. Raises ValueError."""
    match value:
        case Namespace():
            return "Namespace", _attributes(value)
        case SimpleNamespace():
            return "SimpleNamespace", vars(value)
        case enum.Enum():
            return "enum", _enum_names(value)
        case PurePath():
            return "Path", str(value)
        case set():
            return "set", sorted(value, key=repr)
        case bytes():
            return "bytes", _as_text(value)
        case torch.dtype():
            return "torch.dtype", str(value)
        case torch.device():
            return "torch.device", str(value)
        case Tensor():
            flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            return "Tensor", [value.dtype, list(value.shape), flat.view(torch.uint8).numpy().tobytes()]
        case np.ndarray() if value.dtype.kind in _NUMERIC_KINDS:
            return "ndarray", [value.dtype.str, list(value.shape), value.tobytes()]
        case np.generic() if value.dtype.kind in _NUMERIC_KINDS:
            return "numpy scalar", np.asarray(value)
    raise ValueError(
        f"is of type {type(value).__name__}, which a checkpoint cannot hold; "
        "convert it to numbers, strings, lists and dicts"
    )


def put_together(kind: str, content: Any) -> Any:
    """Undo `take_apart`. Raises ValueError or TypeError."""
    if kind not in _MAKERS:
        raise ValueError(f"it holds a value of the unknown kind {kind!r}; upgrade megatron-moe")
    return _MAKERS[kind](content)


def _attributes(namespace: Namespace) -> dict[str, Any]:
    """Of a subclass, such as that of `get_args()`, only the public values are settings."""
    if type(namespace) is Namespace:
        return vars(namespace)
    public = {name: getattr(namespace, name) for name in dir(namespace) if not name.startswith("_")}
    return {name: value for name, value in public.items() if name in vars(namespace) or not callable(value)}


def _as_text(data: bytes) -> str:
    if len(data) > _MOST_BYTES:
        raise ValueError(f"has {len(data):,} bytes, of at most {_MOST_BYTES:,}; make it a ShardedTensor")
    return base64.b64encode(data).decode()


def _enum_names(member: enum.Enum) -> list[str]:
    cls = type(member)
    if _imported(cls.__module__, cls.__qualname__) is not cls or member.name not in cls.__members__:
        raise ValueError(f"is {member!r}, which could not be found again by its name; store its value")
    return [cls.__module__, cls.__qualname__, member.name]


def _imported(module: str, qualified_name: str) -> Any:
    """Look among what the program has imported itself, and past any `__getattr__`."""
    found = importlib.import_module(module) if module in _OWN_ENUMS else sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


def _enum_member(names: list[str]) -> enum.Enum:
    module, name, member = map(str, names)
    cls = _imported(module, name)
    if not isinstance(cls, enum.EnumType) or member not in cls.__members__:
        raise ValueError(
            f"it holds {name}.{member}, and a checkpoint never causes an import; first import a {module} "
            "that has it"
        )
    return cls[member]


def _array(content: list[Any]) -> np.ndarray:
    dtype, shape, data = content
    if np.dtype(dtype).kind not in _NUMERIC_KINDS:
        raise ValueError(f"it holds an array of {dtype!r}")
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _tensor(content: list[Any]) -> Tensor:
    dtype, shape, data = content
    if not data:
        return torch.empty(0, dtype=dtype, device="cpu").reshape(shape)
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy()).view(dtype).reshape(shape)


_MAKERS: dict[str, Callable[[Any], Any]] = {
    "Namespace": lambda attributes: Namespace(**attributes),
    "SimpleNamespace": lambda attributes: SimpleNamespace(**attributes),
    "enum": _enum_member,
    "Path": Path,
    "set": set,
    "bytes": base64.b64decode,
    "torch.dtype": _TORCH_DTYPES.__getitem__,
    "torch.device": torch.device,
    "Tensor": _tensor,
    "ndarray": _array,
    "numpy scalar": lambda array: array[()],
}
