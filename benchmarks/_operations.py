"""Lists what a GPU would be asked to do, by watching torch's operations on meta tensors."""

import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GEMM = "GEMM"
ATTENTION = "attention"
GLUE = "glue"
ALL_TO_ALL = "all-to-all"
COLLECTIVE = "collective"
HOST_READ = "host read"
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_WRITE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero_", "fill_"}
_GATHERS = {"index", "index_select", "gather", "embedding"}
_SCATTERS = {"index_put_", "index_add_", "index_copy_", "scatter_", "scatter_add_"}
_ALIGNMENT = 16


def call(operator: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator. On meta tensors, torch 2.11 takes the `out_dtype` of `addmm` for a factor."""
    if operator is torch.ops.aten.addmm.dtype_out and kwargs["out"].is_meta:
        return kwargs["out"]
    return operator(*args, **kwargs)


@dataclass(frozen=True)
class Operation:
    name: str
    kind: str
    engine: str
    """Whose kernel it is, which decides its rate."""
    bytes: int
    """Inputs plus outputs. For a collective, what this rank hands over."""
    flops: float
    padding: float
    """Of a grouped GEMM: its experts for each row."""
    place: str
    is_backward: bool


@dataclass(frozen=True)
class Experts:
    """Describes one rank's share of a balanced micro-batch."""

    count: int
    rows: int
    matrices: tuple[tuple[int, int], ...]


class Recorder(TorchDispatchMode):
    """Lists operations. `answer` gives the values that the host reads, since meta tensors have none."""

    def __init__(self, experts: Experts, answer: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.experts, self._answer = experts, answer

    def add(self, name: str, kind: str, engine: str, size: int, flops: float = 0, padding: float = 0) -> None:
        is_backward = torch._C._current_autograd_node() is not None
        self.operations.append(Operation(name, kind, engine, size, flops, padding, _caller(), is_backward))

    def add_grouped_gemm(self, name: str, engine: str, size: int, matrix: Iterable[int]) -> None:
        height, width = matrix
        rows = self.experts.rows
        self.add(name, GEMM, engine, size, 2 * rows * height * width, self.experts.count / rows)

    def add_launch(self, name: str, engine: str, tensors: list[Tensor]) -> None:
        """List a kernel of ours. It is a grouped GEMM if it is handed a stack of the experts' matrices."""
        stacks = [(self.experts.count, *matrix) for matrix in self.experts.matrices]
        weights = next((tensor for tensor in tensors if tuple(tensor.shape) in stacks), None)
        if weights is None:
            self.add(name, GLUE, engine, _bytes(tensors))
            return
        accumulates = weights.dtype == torch.float32
        size = _bytes(tensors) + (_bytes(weights) if accumulates else 0)
        self.add_grouped_gemm(name, engine, size, weights.shape[1:])

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        to_host = name == "_to_copy" and kwargs.get("device") == torch.device("cpu")
        if (to_host or name == "_local_scalar_dense") and args[0].is_meta:
            self.add(name, HOST_READ, "torch", _bytes(args[0]))
            values = self._answer(args[0])
            return values if to_host else values.item()
        result = call(operator, args, kwargs)
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if not is_view and name not in _FREE and _tensors((args, result)):
            self._add_torch(name, operator.namespace, args, kwargs, result)
        return result

    def _add_torch(self, name: str, namespace: str, args: Any, kwargs: Any, result: Any) -> None:
        inputs = [*args, *(value for key, value in kwargs.items() if key != "out")]
        size = _bytes(inputs) + _bytes(result)
        if namespace == "c10d":
            kind = ALL_TO_ALL if name.startswith("alltoall") else COLLECTIVE
            self.add(name, kind, "NCCL", max(map(_bytes, _tensors(args))))
        elif name in ("mm", "bmm", "addmm", "addmm_"):
            left, right = args[1:3] if name.startswith("add") else args[:2]
            engine = _dense_engine(left, right, result)
            self.add(name, GEMM, engine, size, 2 * left.numel() * right.shape[-1])
        elif name == "_grouped_mm":
            stack = result if result.ndim == 3 else args[1]
            self.add_grouped_gemm(name, "CUTLASS", size, stack.shape[1:])
        elif "attention" in name:
            self._add_attention(name, args, size)
        else:
            self.add(name, GLUE, "torch", _glue_bytes(name, inputs, result))

    def _add_attention(self, name: str, args: Any, size: int) -> None:
        """Count half of the scores, as it is causal: two products forward and five backward."""
        is_backward = "backward" in name
        query = args[1] if is_backward else args[0]
        length = max(query.shape[:-1])
        products = 5 if is_backward else 2
        engine = "cuDNN attention" if "cudnn" in name else "flash attention"
        self.add(name, ATTENTION, engine, size, products * query.numel() * length)


def _dense_engine(left: Tensor, right: Tensor, result: Tensor) -> str:
    if left.itemsize > 2:
        return "cuBLAS fp32"
    for matrix in (left, right, result):
        row_bytes, start = max(matrix.stride()[-2:]) * matrix.itemsize, matrix.storage_offset()
        if row_bytes % _ALIGNMENT or start * matrix.itemsize % _ALIGNMENT:
            return "cuBLAS misaligned"
    return "cuBLAS"


def _glue_bytes(name: str, inputs: list[Any], result: Any) -> int:
    """Count the bytes moved. A first argument counts only as far as it is read."""
    others = _bytes(inputs[1:])
    if name in _WRITE_ONLY or name == "copy_":
        return others + _bytes(result)
    if name in _GATHERS:
        return others + 2 * _bytes(result)
    if name in _SCATTERS:
        return 2 * others
    return _bytes(inputs) + _bytes(result)


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_meta]


def _bytes(values: Any) -> int:
    """Add up the tensors' bytes. A broadcast dimension counts once."""
    total = 0
    for tensor in _tensors(values):
        size = tensor.itemsize
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
            size *= length if stride else min(length, 1)
        total += size
    return total


def _caller() -> str:
    """Name the library's innermost function, or autograd's node if torch itself is running backward."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        path = Path(frame.f_code.co_filename)
        if "megatron/core" in path.as_posix():
            return f"{path.name}:{frame.f_code.co_name}"
    node = torch._C._current_autograd_node()
    return node.name() if node else ""
