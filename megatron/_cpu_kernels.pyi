"""The module built from csrc/cpu.

Tensors are passed as the addresses of contiguous data, 0 for none. Dtypes and activation functions are
numbered as in csrc/cpu/kernels.h.
"""

from collections.abc import Sequence
from typing import TypeAlias

# tokens, slots, experts, hidden, ffn, gated
_Sizes: TypeAlias = tuple[int, int, int, int, int, bool]
# sizes, function, dtype, and the addresses of tokens, probs, w1, w2, b1, b2, pair, ends and the first GEMM
_Layer: TypeAlias = tuple[_Sizes, int, int, Sequence[int]]
# instruction set, threads, workspace
_Machine: TypeAlias = tuple[str, int, int]

def instruction_sets() -> list[str]:
    """Those that this CPU can run, fastest first."""

def workspace_size(sizes: _Sizes, threads: int, /) -> int:
    """In floats, for `forward` and `backward`."""

def prefer_huge_pages(address: int, size: int, /) -> None: ...
def plan(expert_ids: int, pairs: int, experts: int, pair: int, ends: int, /) -> None: ...
def forward(layer: _Layer, machine: _Machine, output: int, /) -> None: ...
def backward(layer: _Layer, machine: _Machine, gradients: Sequence[int], /) -> None:
    """The gradients are those of the output, tokens, probs, w1, w2, b1 and b2."""

def softmax(machine: _Machine, logits: int, dtype: int, rows: int, columns: int, sums: int, /) -> None:
    """The workspace holds a row for each thread."""
