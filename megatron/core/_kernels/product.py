"""Dense matrix products. They are torch's, except on a CPU where the C++ is faster.

Without instructions for 16-bit numbers torch reaches from a fiftieth to a quarter of its fp32 rate. The C++
widens them while it packs.
"""

from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.core._base import hardware
from megatron.core._kernels import _cpp
from megatron.core._kernels._operator import no_result, operator

_NN, _NT, _TN = range(3)
"""As in BLAS: whether the left and the right operand are stored as they are (N) or transposed (T)."""


@operator(lambda left, right: left.new_empty(left.shape[0], right.shape[1]))
def product(left: Tensor, right: Tensor) -> Tensor:
    return product_into(left.new_empty(len(left), right.shape[1]), left, right)


def product_into(out: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Write left @ right into `out`, whose rows are contiguous."""
    if _suits_cpp(left, right):
        return _multiply(out, left, right, accumulate=False)
    return torch.mm(left, right, out=out)


@operator(no_result, mutates=("total",))
def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add left @ right to `total`. If that is fp32, a GPU does not round the product to 16 bits first."""
    if _suits_cpp(left, right, accumulate=True) and _cpp.takes(total) and total.is_contiguous():
        _multiply(total, left, right, accumulate=True)
    elif total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.dtype == torch.float32 and left.itemsize == 2 and _accumulates_wide(total.device):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.add_(left @ right)


@operator(lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]))
def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear`, without a gradient."""
    if not _suits_cpp(x, weight.T):
        return F.linear(x, weight, bias).contiguous()
    result = x.new_empty(*x.shape[:-1], len(weight))
    if bias is not None:
        result.copy_(bias)
    _multiply(result.view(-1, len(weight)), x.reshape(-1, x.shape[-1]), weight.T, accumulate=bias is not None)
    return result


def _accumulates_wide(device: torch.device) -> bool:
    """Say whether torch multiplies 16-bit matrices into an fp32 one there. Meta stands for a GPU."""
    return device.type == "meta" or (device.type == "cuda" and hardware.capability(device) >= (8, 0))


def _suits_cpp(left: Tensor, right: Tensor, accumulate: bool = False) -> bool:
    rows, columns = prod(left.shape[:-1]), right.shape[1]
    depth = None if accumulate else right.shape[0]
    return _cpp.takes(left, right) and _cpp.multiplies_faster(left.dtype, rows, columns, depth)


def _multiply(total: Tensor, left: Tensor, right: Tensor, accumulate: bool) -> Tensor:
    (m, n), k = total.shape, len(right)
    if (left.shape, right.shape) != ((m, k), (k, n)):
        raise ValueError(f"{list(left.shape)} times {list(right.shape)} is not {[m, n]}")
    if left.stride(1) != 1:
        form, left = _TN, left.T
    elif right.stride(1) != 1:
        form, right = _NT, right.T
    else:
        form = _NN
    matrices = (_cpp.strided(_cpp.with_contiguous_rows(x)) for x in (left, right, total))
    _cpp.run("multiply", (form, *matrices, m, n, k, accumulate), workspace=_cpp.workspace_for("multiply"))
    return total
