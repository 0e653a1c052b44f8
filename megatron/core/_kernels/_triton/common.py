"""What the kernels share: the activations, and three things that Triton's interpreter gets wrong."""

from typing import Any

import triton
import triton.language as tl

from megatron.core._kernels._triton import INTERPRETED
from megatron.core._kernels.activation import Activation

_INTERPRETED = tl.constexpr(INTERPRETED)


def _interpreted_range(*bounds: Any) -> range:
    """Stand in for `tl.range`: Triton 3.6 cannot turn a run-time bound into an int under numpy 2.4."""
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


between = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def multiply_add(left, right, total):
    if _INTERPRETED:  # It would multiply the bits of bf16 numbers as integers.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def rounded(x, like):
    """fp32 `x` in the dtype that `like` points to."""
    if _INTERPRETED and like.dtype.element_ty == tl.bfloat16:  # It would truncate.
        bits = x.to(tl.uint32, bitcast=True)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(like.dtype.element_ty)


@triton.jit
def read(pointers, mask):
    return tl.load(pointers, mask, other=0).to(tl.float32)


@triton.jit
def write(pointers, x, mask):
    tl.store(pointers, rounded(x, pointers), mask)


def keywords_of(activation: Activation) -> dict[str, Any]:
    """Give a kernel its activation. An `offset` or `limit` of None is compiled away."""
    return {
        "FUNCTION": activation.name,
        "GATED": activation.gated,
        "offset": activation.offset or None,
        "limit": activation.limit,
    }


@triton.jit
def _function(x, FUNCTION: tl.constexpr):
    """The value and the slope. NaN stays NaN."""
    if FUNCTION == "silu":
        share = 1 / (1 + tl.exp(-x))
        return x * share, share * (1 + x * (1 - share))
    elif FUNCTION == "quick_gelu":
        share = 1 / (1 + tl.exp(-1.702 * x))
        return x * share, share * (1 + 1.702 * x * (1 - share))
    elif FUNCTION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        return x * share, share + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif FUNCTION == "gelu_tanh":
        share = 1 / (1 + tl.exp(-1.5957691216057308 * x * (1 + 0.044715 * x * x)))
        return x * share, share + x * share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    elif FUNCTION == "relu":
        return tl.where(x < 0, 0, x), (x > 0).to(tl.float32)
    else:
        tl.static_assert(FUNCTION == "squared_relu")
        positive = tl.where(x < 0, 0, x)
        return positive * positive, 2 * positive


@triton.jit
def activate(x, limit, FUNCTION: tl.constexpr):
    """The function's value and slope. As in torch, the limit itself still has a slope."""
    if limit is None:
        value, slope = _function(x, FUNCTION)
    else:
        value, slope = _function(tl.where(x > limit, limit, x), FUNCTION)
        slope = tl.where(x > limit, 0, slope)
    return value, slope


@triton.jit
def up_factor(up, offset, limit):
    """What a gated activation multiplies the function by. NaN stays NaN."""
    if limit is not None:
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if offset is not None:
        up += offset
    return up


@triton.jit
def up_gradient(grad, up, limit):
    """The gradient of `up`, from that of its factor."""
    if limit is not None:
        grad = tl.where(tl.abs(up) > limit, 0, grad)
    return grad


@triton.jit
def activation_backward(
    pre, scaled, d_pre, z, scale, row, column, mask, offset, limit,
    FFN: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    """Store s A and dH for a tile of Z, and return its Z A. The three pointers are at the tile's row 0."""
    at = row * (FFN + FFN * GATED) + column
    active, slope = activate(read(pre + at, mask), limit, FUNCTION)
    if GATED:
        up = read(pre + at + FFN, mask)
        write(d_pre + at + FFN, up_gradient(z * scale * active, up, limit), mask)
        factor = up_factor(up, offset, limit)
        active, slope = active * factor, slope * factor
    write(d_pre + at, z * scale * slope, mask)
    write(scaled + row * FFN + column, active * scale, mask)
    return tl.where(mask, z * active, 0)
