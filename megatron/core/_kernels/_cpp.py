"""The kernels in csrc/cpu. They take shapes and strides on trust, and allocate no tensor."""

import math
import os
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from megatron.core._base.errors import UserError, require
from megatron.core._kernels._experts_types import ExpertGradients, Layer
from megatron.core._kernels._operator import constant
from megatron.core._kernels.activation import FUNCTIONS, UNKNOWN_FUNCTION, Activation

# In the order of the enum in csrc/cpu/kernels.h.
_DTYPES = torch.float32, torch.bfloat16, torch.float16
_TILE_COLUMNS, _TILE_DEPTH = 256, 256
_ROWS_WORTH_A_THREAD = 384
_INTERFACE = 5
"""As in csrc/cpu/module.cpp. Raise both when the arguments of a kernel, or their meanings, change."""
_BF16_VARIABLE = "MEGATRON_BF16_INSTRUCTIONS"
_BF16_INSTRUCTIONS = "amx", "avx512_bf16", "emulated_amx", "emulated_avx512_bf16"
_CPU = torch.device("cpu")
_per_thread = threading.local()


@cache
def extension() -> Any:
    install = "pip install .  # in your clone"
    module = require("megatron._cpu_kernels", needed_for="it", install=install)
    if not hasattr(module, "interface") or module.interface() != _INTERFACE:
        raise UserError(f"{module.__file__} was built from other sources. Rebuild it with: {install}")
    return module


@cache
def unsuitable(device: torch.device, dtype: torch.dtype) -> str | None:
    """Say why the C++ cannot work on such tensors, or None if it can."""
    if device.type != "cpu":
        return f"it runs on the CPU, not on {device.type}"
    if dtype not in _DTYPES:
        return f"it does not take {dtype}"
    try:
        extension()
    except UserError as error:
        return str(error)
    return None


@constant
def _serves(dtype: torch.dtype) -> bool:
    return unsuitable(_CPU, dtype) is None


def takes(first: Tensor, *others: Tensor) -> bool:
    """Say whether the C++ can work on these tensors: one dtype, real memory, and none of them empty."""
    if not first.is_cpu or not _serves(first.dtype):
        return False
    return all(_has_cpu_memory(x) and x.dtype == first.dtype for x in (first, *others))


def _has_cpu_memory(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.numel() > 0


def run(kernel: str, *arguments: Any, workspace: int = 0, instructions: str | None = None) -> Any:
    """Call a kernel on torch's threads. `workspace` is in floats."""
    machine = instructions or instruction_set(), torch.get_num_threads(), _workspace(workspace)
    return getattr(extension(), kernel)(machine, *arguments)


def workspace_for(kernel: str, *sizes: Any) -> int:
    return getattr(extension(), f"{kernel}_workspace")(*sizes, torch.get_num_threads())


def with_contiguous_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def strided(x: Tensor) -> tuple:
    """Describe a tensor of two or four dimensions, the last of them contiguous, to the C++."""
    return x, _DTYPES.index(x.dtype), *x.stride()[:-1]


def rows(x: Tensor | None) -> tuple:
    """Describe a contiguous tensor to the C++, as the matrix of its last dimension's rows."""
    if x is None or x.numel() == 0:
        return None, 0, 0
    return x, _DTYPES.index(x.dtype), x.shape[-1]


@cache
def instruction_set() -> str:
    """Name the best instructions that this CPU has: avx512, avx2 or baseline."""
    return extension().instruction_sets()[0]


def experts_instructions(dtype: torch.dtype) -> str:
    """Name the instructions that multiply the experts' matrices."""
    for_bf16 = bf16_instructions() if dtype == torch.bfloat16 else None
    return for_bf16 or instruction_set()


@cache
def bf16_instructions() -> str | None:
    """Name the bf16 instructions that the experts use, if any."""
    asked = os.environ.get(_BF16_VARIABLE) or "auto"
    can_run = extension().can_run
    if asked == "auto":  # Intel's recent cores are slower with AVX-512 BF16 than with fp32.
        fastest = "avx512_bf16" if extension().is_amd() else "amx"
        return fastest if can_run(fastest) else None
    if asked == "none":
        return None
    if asked not in _BF16_INSTRUCTIONS or not can_run(asked):
        choices = ", ".join(["auto", "none", *filter(can_run, _BF16_INSTRUCTIONS)])
        raise UserError(f"{_BF16_VARIABLE} is {asked!r}, but this CPU can run only these: {choices}.")
    return asked


def multiplies_faster(dtype: torch.dtype, rows: int, columns: int, depth: int | None = None) -> bool:
    """Say whether the C++ is faster than torch for a result of this shape. A sum onto one has no `depth`.

    Torch is slow in 16 bits, unless the CPU has bf16 instructions. In fp32 it is level or ahead, except on
    x86 with many rows. If one tile spans the result's width, we read the large operand only once. If one
    spans the depth, we write the result only once, which torch's library for AMD's CPUs first zeroes.
    """
    if dtype != torch.float32:
        may_use_instructions = extension().has_bfloat16() and os.environ.get(_BF16_VARIABLE) != "none"
        return dtype == torch.float16 or not may_use_instructions
    if rows < _ROWS_WORTH_A_THREAD * torch.get_num_threads() or instruction_set() == "baseline":
        return False
    is_shallow = depth is not None and depth <= _TILE_DEPTH
    return columns <= _TILE_COLUMNS or (is_shallow and extension().is_amd())


def on_huge_pages(fresh: Tensor) -> Tensor:
    """Ask for huge pages for an unwritten buffer, if it is on a CPU, which touches them ten times as fast."""
    if takes(fresh):
        extension().prefer_huge_pages(fresh, fresh.nbytes)
    return fresh


def softmax_(logits: Tensor) -> Tensor:
    """Replace each row, which is contiguous, by its softmax; return its peak and sum, as [T, 2]."""
    sums = logits.new_empty(len(logits), 2, dtype=torch.float32)
    run("softmax", strided(logits), *logits.shape, sums, workspace=torch.get_num_threads() * logits.shape[1])
    return sums


class CppExperts:
    def unsuitable(
        self, device: torch.device, dtype: torch.dtype, activation: Activation, hidden: int, ffn: int
    ) -> str | None:
        if activation.name is None:
            return UNKNOWN_FUNCTION
        if hidden == 0 or ffn == 0:
            return "the experts have no weights"
        return unsuitable(device, dtype)

    def forward(
        self, layer: Layer, expert_ids: Tensor, assignments: int | None, for_backward: bool
    ) -> tuple[Tensor, Sequence[Tensor]]:
        experts, width, _ = layer.weights.w1.shape
        pair, ends = expert_ids.new_empty(expert_ids.numel()), expert_ids.new_empty(experts)
        extension().plan(expert_ids, len(pair), experts, pair, ends)
        count = int(ends[-1]) if assignments is None else assignments
        pre = on_huge_pages(layer.tokens.new_empty(count if for_backward else 0, width))
        saved = pair[:count], ends, pre
        output = torch.empty_like(layer.tokens, dtype=torch.float32)
        _run_experts("experts", layer, saved, rows(output))
        return output.to(layer.tokens.dtype), saved

    def saved_like(self, layer: Layer, assignments: int, for_backward: bool) -> list[Tensor]:
        experts, width, _ = layer.weights.w1.shape
        pair, ends = (layer.tokens.new_empty(size, dtype=torch.int64) for size in (assignments, experts))
        return [pair, ends, layer.tokens.new_empty(assignments if for_backward else 0, width)]

    def backward(
        self, layer: Layer, saved: Sequence[Tensor], grad: Tensor, into: ExpertGradients
    ) -> tuple[Tensor, Tensor]:
        d_tokens = torch.empty_like(layer.tokens, dtype=torch.float32)
        d_probs = torch.zeros_like(layer.probs)
        sums = [total if total is None else total.float().contiguous() for total in into]
        d_weights = tuple(map(rows, sums))
        _run_experts("experts_backward", layer, saved, rows(grad), rows(d_tokens), d_probs, d_weights)
        for total, summed in zip(into, sums, strict=True):
            if total is not None and summed is not None and summed is not total:
                total.copy_(summed)
        return d_tokens.to(layer.tokens.dtype), d_probs


def _run_experts(kernel: str, layer: Layer, saved: Sequence[Tensor], *arguments: Any) -> None:
    sizes = *layer.probs.shape, *layer.weights.w2.shape, layer.activation.gated
    weights = tuple(map(rows, layer.weights))
    pair, ends, pre = saved
    function = list(FUNCTIONS.values()).index(layer.activation.function)
    limit = math.inf if layer.activation.limit is None else layer.activation.limit
    activation = function, layer.activation.offset, limit
    described = sizes, activation, rows(layer.tokens), layer.probs, weights, pair, ends, rows(pre)
    instructions = experts_instructions(layer.tokens.dtype)
    run(kernel, described, *arguments, workspace=workspace_for("experts", sizes), instructions=instructions)


def _workspace(floats: int) -> Tensor:
    """Return the scratch memory that all layers share: fresh pages cost a tenth of a small layer's time."""
    if not hasattr(_per_thread, "workspace") or len(_per_thread.workspace) < floats:
        _per_thread.workspace = ()  # Free the old one first.
        _per_thread.workspace = torch.empty(floats, dtype=torch.float32, device="cpu")
    return _per_thread.workspace
