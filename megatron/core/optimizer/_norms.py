"""Sums of squares that stay accurate for tensors of any size."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from megatron.core._kernels import _cpp

_ROW = 1024
_BLOCK = 4096 * _ROW
"""Elements widened at a time, when they have 16 bits."""


def squared_norms(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Compute the sum of squares of each 1-D tensor, in float64. Reads nothing back from a GPU."""
    if not tensors:
        return torch.zeros(0, dtype=torch.float64, device=device)
    if device.type == "cpu":
        return torch.stack(
            [_in_cpp(tensor) if _cpp.takes(tensor) else _by_rows(tensor) for tensor in tensors]
        )
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=dtype)).double().square()


def _in_cpp(tensor: Tensor) -> Tensor:
    total = tensor.new_empty((), dtype=torch.float64)
    _cpp.run("sum_of_squares", _cpp.rows(tensor.contiguous()), tensor.numel(), total)
    return total


def _by_rows(tensor: Tensor) -> Tensor:
    """Sum row by row. Torch's one run on a CPU loses the fourth digit of fp32 at ten million elements."""
    whole = len(tensor) - len(tensor) % _ROW
    blocks = [*tensor[:whole].view(-1, _ROW).split(_BLOCK // _ROW), tensor[None, whole:]]
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return torch.cat([vector_norm(block, dim=1, dtype=dtype) for block in blocks]).double().square().sum()
