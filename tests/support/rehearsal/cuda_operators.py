"""CPU versions of operators that only CUDA has, or that take less there.

The limits are those of torch's `Blas.cpp`, `GroupedMMUtils.h`, `GroupMMCommon.cuh` and
`FusedAdamWKernel.cu`. Attention's are in `support.flash`.
"""

import torch

from support.rehearsal import card, faults, memory, streams

aten = torch.ops.aten
_HALVES = torch.bfloat16, torch.float16
_MOST_GROUPS = 1023


def _require(holds, message):
    if not holds:
        faults.fail(message)


def _wide_product(left, right, out_dtype, dimensions):
    _require(left.ndim == right.ndim == dimensions, f"a product with out_dtype takes {dimensions}-D operands")
    _require(left.dtype == right.dtype, "a product with out_dtype takes operands of one dtype")
    widens = out_dtype == torch.float32 and left.dtype in _HALVES
    _require(out_dtype == left.dtype or widens, "out_dtype must be the operands', or fp32 for 16-bit ones")
    wide = torch.promote_types(out_dtype, torch.float32)
    return left.to(wide) @ right.to(wide)


def _deliver(result, out_dtype, out):
    if out is None:
        return result.to(out_dtype)
    _require(out.dtype == out_dtype, "out must have out_dtype")
    _require(out.shape == result.shape, f"out has shape {list(out.shape)}, not {list(result.shape)}")
    return out.copy_(result)


def _mm(left, right, out_dtype, out=None):
    return _deliver(_wide_product(left, right, out_dtype, 2), out_dtype, out)


def _bmm(left, right, out_dtype, out=None):
    return _deliver(_wide_product(left, right, out_dtype, 3), out_dtype, out)


def _addmm(total, left, right, out_dtype, beta=1, alpha=1, out=None):
    _require(total.dtype in (out_dtype, left.dtype), "addmm's addend must have out_dtype or the operands'")
    result = alpha * _wide_product(left, right, out_dtype, 2)
    return _deliver(result + beta * total.to(result.dtype) if beta else result, out_dtype, out)


def _grouped_mm(left, right, offs=None, bias=None, out_dtype=None):
    """The CPU's kernel checks dtypes and the strides of a matrix as CUDA's does."""
    for operand in (left, right):
        _require(operand.data_ptr() % 16 == 0, "grouped_mm takes operands that are aligned to 16 bytes")
        is_aligned = operand.ndim == 2 or operand.stride(0) * operand.itemsize % 16 == 0
        _require(is_aligned, "grouped_mm takes matrices that lie a multiple of 16 bytes apart")
    if left.dtype == torch.bfloat16 and card.get_device_capability()[0] in (9, 10):
        _require_fast_path_limits(left, right, offs)
    elif offs is not None:
        streams.current_stream().synchronize("grouped_mm off its fast path")
    result = aten._grouped_mm(left, right, offs, bias, out_dtype)
    if (left.ndim, right.ndim) == (2, 3) and len(offs):
        memory.fill_with_garbage(result[int(offs[-1]) :])
    return result


def _require_fast_path_limits(left, right, offs):
    groups = len(left if offs is None else offs)
    _require(groups <= _MOST_GROUPS, f"grouped_mm takes at most {_MOST_GROUPS} groups")
    if offs is None:
        return
    _require(offs.is_contiguous(), "grouped_mm takes contiguous offsets")
    sizes = offs.diff(prepend=offs.new_zeros(1))
    _require(bool((sizes >= 0).all()), "grouped_mm takes offsets that do not fall")
    if left.ndim == right.ndim == 2:
        cuts_a_contiguous_dimension = left.stride(0) != 1 or right.stride(0) == 1
        if cuts_a_contiguous_dimension:
            _require(sizes.all(), "grouped_mm takes no empty group along a contiguous dimension")
    else:
        cuts_a_contiguous_dimension = left.ndim == 3 or left.stride(0) == 1
    if cuts_a_contiguous_dimension:
        is_aligned = not (sizes[:-1] % 8).any()
        _require(is_aligned, "grouped_mm cuts a contiguous dimension only at multiples of 16 bytes")


def _fused_adamw(weights, grads, first, second, largest, steps, **settings):
    for tensors in zip(weights, grads, first, second, strict=True):
        layouts = {(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors}
        is_dense = torch._prims_common.is_non_overlapping_and_dense_or_false(tensors[0])
        is_alike = len(layouts) == 1 and tensors[0].dtype == weights[0].dtype
        _require(is_alike and is_dense, "fused AdamW takes dense tensors of one dtype and layout")
    scalars = memory.tensors_in([steps, settings.get("grad_scale"), settings.get("found_inf")])
    is_fp32 = all(scalar.dtype == torch.float32 for scalar in scalars)
    _require(is_fp32, "fused AdamW reads its steps, grad_scale and found_inf as fp32")
    return aten._fused_adamw_.default(weights, grads, first, second, largest, steps, **settings)


STAND_INS = {
    aten.mm.dtype: _mm,
    aten.mm.dtype_out: _mm,
    aten.bmm.dtype: _bmm,
    aten.bmm.dtype_out: _bmm,
    aten.addmm.dtype: _addmm,
    aten.addmm.dtype_out: _addmm,
    aten._grouped_mm.default: _grouped_mm,
    aten._fused_adamw_.default: _fused_adamw,
}
