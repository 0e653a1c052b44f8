"""The module built from csrc/cpu.

A struct of csrc/cpu/kernels.h is passed as a tuple of its fields, and an enum as its position. A tensor
stands for its address: it is contiguous unless it comes with strides. Workspaces are counted in floats.
"""

from typing import TypeAlias

from torch import Tensor

_Machine: TypeAlias = tuple[str, int, Tensor]
_Matrix: TypeAlias = tuple[Tensor | None, int, int]
_Heads: TypeAlias = tuple[Tensor, int, int, int, int]

def instruction_sets() -> list[str]:
    """Those that this CPU can run, fastest first."""

def can_run(name: str, /) -> bool:
    """It also knows the bf16 instructions of csrc/cpu/bfloat16.h, which may stand for an instruction set."""

def interface() -> int: ...
def has_bfloat16() -> int: ...
def is_amd() -> int: ...
def prefer_huge_pages(data: Tensor, size: int, /) -> None: ...
def plan(expert_ids: Tensor, pairs: int, experts: int, pair: Tensor, ends: Tensor, /) -> None: ...
def experts_workspace(sizes: tuple, threads: int, /) -> int: ...
def experts(machine: _Machine, layer: tuple, output: _Matrix, /) -> None: ...
def experts_backward(
    machine: _Machine, layer: tuple, d_output: _Matrix, d_input: _Matrix, d_probs: Tensor, d_weights: tuple, /
) -> None: ...
def multiply_workspace(threads: int, /) -> int: ...
def multiply(machine: _Machine, product: tuple, /) -> None: ...
def softmax(machine: _Machine, logits: _Matrix, rows: int, n: int, sums: Tensor, /) -> None:
    """In place. The workspace holds a row for each thread."""

def attention_workspace(keys: int, key_size: int, value_size: int, threads: int, /) -> int: ...
def attention(machine: _Machine, attention: tuple, /) -> None: ...
def attention_backward(machine: _Machine, attention: tuple, gradients: tuple, /) -> None: ...
def rms_norm(
    machine: _Machine,
    stream: _Matrix,
    branch: _Matrix,
    x: _Matrix,
    rows: int,
    n: int,
    gain: Tensor,
    eps: float,
    y: _Matrix,
    scales: Tensor,
    /,
) -> None:
    """If there is a `branch`, `x` is first set to `stream + branch`."""

def rms_norm_backward(
    machine: _Machine,
    x: _Matrix,
    rows: int,
    n: int,
    gain: Tensor,
    scales: Tensor,
    d_y: _Matrix,
    passing: _Matrix,
    d_x: _Matrix,
    d_gains: Tensor,
    parts: int,
    /,
) -> None:
    """`d_gains` is [parts, n], for the caller to add up. `passing`, if given, is added to `d_x`."""

def rotate_workspace(n: int, threads: int, /) -> int: ...
def rotate(
    machine: _Machine,
    rotation: tuple,
    x: _Heads,
    y: _Heads,
    positions: int,
    batch: int,
    heads: int,
    n: int,
    /,
) -> None: ...
def dropout(machine: _Machine, dropout: tuple, x: _Matrix, y: _Matrix, rows: int, n: int, /) -> None: ...
def symmetric(
    machine: _Machine, of_rows: Tensor, of_columns: Tensor, values: Tensor, rows: int, n: int, /
) -> None:
    """The float64 values of `rng.symmetric`, from `rng.addends`."""

def top_k(machine: _Machine, scores: _Matrix, rows: int, n: int, k: int, best: Tensor, /) -> int:
    """0 if `best` is not to be used: there is a tie or a NaN, or k is above 32."""

def sum_of_squares(machine: _Machine, x: _Matrix, n: int, total: Tensor, /) -> None:
    """`total` is float64."""

def adamw(
    machine: _Machine, settings: tuple, weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, n: int, /
) -> None: ...
