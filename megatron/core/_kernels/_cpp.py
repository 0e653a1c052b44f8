"""The kernels in csrc/cpu. They take bare addresses, so this file owns every allocation."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.core._errors import UserError, require
from megatron.core._kernels._experts_types import ExpertGradients, Layer
from megatron.core._kernels.activation import Activation, gelu_tanh, squared_relu

# In the order of the enums in csrc/cpu/kernels.h.
_DTYPES = torch.float32, torch.bfloat16, torch.float16
_FUNCTIONS = F.gelu, gelu_tanh, F.silu, F.relu, squared_relu
_per_thread = threading.local()


@cache
def _native() -> Any:
    return require("megatron._cpu_kernels", needed_for="it", install="pip install . (in the checkout)")


@cache
def unsuitable(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the C++ cannot work on such tensors, or None if it can."""
    if device.type != "cpu":
        return f"it runs on the CPU, not on {device.type}"
    if dtype not in _DTYPES:
        return f"it does not take {dtype}"
    try:
        _native()
    except UserError as error:
        return str(error)
    return None


def instruction_set() -> str:
    """The best that this CPU has: avx512, avx2 or baseline."""
    return _native().instruction_sets()[0]


def new_matrix(like: Tensor, rows: int, columns: int) -> Tensor:
    """`new_empty` for a large buffer on any device. A CPU touches fresh huge pages ten times as fast."""
    matrix = like.new_empty(rows, columns)
    if unsuitable(like.device, like.dtype) is None:
        _native().prefer_huge_pages(matrix.data_ptr(), matrix.nbytes)
    return matrix


def softmax_(logits: Tensor) -> Tensor:
    """Replace each row of a contiguous matrix by its softmax; return its peak and sum, as [T, 2]."""
    sums = logits.new_empty(len(logits), 2, dtype=torch.float32)
    machine = _machine(torch.get_num_threads() * logits.shape[1])
    _native().softmax(machine, logits.data_ptr(), _DTYPES.index(logits.dtype), *logits.shape, sums.data_ptr())
    return sums


class CppExperts:
    def unsuitable(
        self, device: torch.device, dtype: torch.dtype, activation: Activation, hidden: int, ffn: int
    ) -> str | None:
        if activation.function not in _FUNCTIONS:
            return f"it knows only the activations {', '.join(f.__name__ for f in _FUNCTIONS)}"
        if hidden == 0 or ffn == 0:
            return "the experts have no weights"
        return unsuitable(device, dtype)

    def forward(
        self, layer: Layer, expert_ids: Tensor, assignments: int | None, for_backward: bool
    ) -> tuple[Tensor, Sequence[Tensor]]:
        experts, width, _ = layer.weights.w1.shape
        pair, ends = expert_ids.new_empty(expert_ids.numel()), expert_ids.new_empty(experts)
        _native().plan(expert_ids.data_ptr(), len(pair), experts, pair.data_ptr(), ends.data_ptr())
        rows = int(ends[-1])
        saved = pair[:rows], ends, new_matrix(layer.tokens, rows if for_backward else 0, width)
        output = torch.zeros_like(layer.tokens, dtype=torch.float32)
        _native().forward(*_describe(layer, saved), output.data_ptr())
        return output.to(layer.tokens.dtype), saved

    def backward(
        self, layer: Layer, saved: Sequence[Tensor], grad: Tensor, into: ExpertGradients
    ) -> tuple[Tensor, Tensor]:
        d_tokens, d_probs = torch.zeros_like(layer.tokens, dtype=torch.float32), torch.zeros_like(layer.probs)
        sums = [total if total is None else total.float().contiguous() for total in into]
        _native().backward(*_describe(layer, saved), _addresses([grad, d_tokens, d_probs, *sums]))
        for total, summed in zip(into, sums, strict=True):
            if total is not None and summed is not None and summed is not total:
                total.copy_(summed)
        return d_tokens.to(layer.tokens.dtype), d_probs


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if tensor is None or tensor.numel() == 0 else tensor.data_ptr() for tensor in tensors]


def _describe(layer: Layer, saved: Sequence[Tensor]) -> tuple[tuple, tuple]:
    """The layer and the machine, as the C++ takes them."""
    sizes = *layer.probs.shape, *layer.weights.w2.shape, layer.activation.gated
    kinds = _FUNCTIONS.index(layer.activation.function), _DTYPES.index(layer.tokens.dtype)
    tensors = _addresses([layer.tokens, layer.probs, *layer.weights, *saved])
    return (sizes, *kinds, tensors), _machine(_native().workspace_size(sizes, torch.get_num_threads()))


def _machine(floats: int) -> tuple[str, int, int]:
    return instruction_set(), torch.get_num_threads(), _workspace(floats).data_ptr()


def _workspace(floats: int) -> Tensor:
    """Kept between calls and shared by all layers: fresh pages would cost a tenth of a small layer's time."""
    if len(getattr(_per_thread, "workspace", ())) < floats:
        _per_thread.workspace = ()  # Free the old one first.
        _per_thread.workspace = torch.empty(floats, dtype=torch.float32, device="cpu")
    return _per_thread.workspace
