"""Cross-entropy over a vocabulary that may be split across ranks, alone or fused with the output layer."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._kernels import _cpp
from megatron.core._kernels._autograd import (
    autocast_input,
    for_autograd,
    gradient_buffer,
    no_autocast,
)
from megatron.core._kernels._optional import triton_kernels
from megatron.core._kernels.product import add_product, product_into
from megatron.core._parallel import comm
from megatron.core._parallel.comm import Group

_BLOCK_ELEMENTS = 1 << 25  # Bounds the fp32 copy that 16-bit logits need.
CPU_CHUNK_BYTES, GPU_CHUNK_BYTES = 1 << 28, 1 << 30
_CLASHING_BYTES, _LINE_BYTES = 1 << 14, 64
_ALIGNMENT = 8
"""Elements. A GEMM whose sizes or strides are no multiple of it loses its vector loads."""


class _Vocabulary(NamedTuple):
    """This rank's part of it."""

    valid: int
    """The logits from here on are padding."""
    group: Group
    kernel: str = "cpp"
    """For the softmax."""


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    valid_rows: int,
    first_row: int = 0,
    group: Group = None,
    kernel: str = "cpp",
) -> Tensor:
    """Compute the loss [T], in at least fp32, of the logits `hidden` [T, h] x `weight`' [V, h].

    `weight` is this rank's slice of a vocabulary split over `group`, from id `first_row` on. Its rows from
    `valid_rows` on are padding. The gradient of `hidden` is this rank's partial sum. That of `weight` goes to
    its `main_grad` if it has one.

    It holds the logits of one chunk of tokens from forward to backward, and computes the others again: the
    weight's gradient cannot be had in forward, since it depends on each token's own upstream gradient.
    """
    vocabulary = _Vocabulary(valid_rows, group, kernel)
    return _LinearCrossEntropy.apply(autocast_input(hidden), weight, labels - first_row, vocabulary)


def cross_entropy(
    logits: Tensor, labels: Tensor, first_row: int = 0, group: Group = None, label_smoothing: float = 0.0
) -> Tensor:
    """Compute the loss [T], in at least fp32, of `logits` [T, V].

    They are one of `group`'s equal slices, from `first_row` on.
    As in Megatron, `label_smoothing` is the probability shared among the wrong labels only.
    """
    return _CrossEntropy.apply(logits, labels - first_row, group, label_smoothing)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _chunk_tokens(hidden: Tensor, weight: Tensor) -> int:
    """Count the tokens of a chunk. The result is the same on every rank of the group."""
    limit = CPU_CHUNK_BYTES if hidden.is_cpu else GPU_CHUNK_BYTES
    tokens = limit // (len(weight) * hidden.itemsize)
    return max(1, tokens if tokens < _ALIGNMENT else tokens - tokens % _ALIGNMENT)


def _multiplied_rows(weight: Tensor, valid: int) -> Tensor:
    """Leave out what a CPU can of the padding. On GPUs all ranks keep the one shape that was proved."""
    matrix = weight[: math.ceil(valid / _ALIGNMENT) * _ALIGNMENT] if weight.is_cpu else weight
    if valid < len(matrix):  # No checkpoint fills the padding, and a NaN there would outlast its factor of 0.
        matrix.data[valid:].nan_to_num_(0, 0, 0)
    return matrix


def _softmax_(logits: Tensor, kernel: str) -> Tensor:
    """Replace each row by its softmax. Return [T, 2]: its peak, and its sum of exp(logit - peak).

    A row of -inf becomes zeros, with a finite peak and a sum of 0.
    """
    if kernel == "triton" and len(logits):
        return triton_kernels("softmax").softmax_(logits)
    if kernel == "cpp" and _cpp.takes(logits):
        return _cpp.softmax_(logits)
    sums = []
    for rows in logits.split(max(1, _BLOCK_ELEMENTS // logits.shape[1])):
        wide = rows.to(_wide(rows.dtype))
        peak = wide.amax(1, keepdim=True).clamp_(min=torch.finfo(wide.dtype).min)
        total = wide.sub_(peak).exp_().sum(1, keepdim=True)
        torch.div(wide, total.clamp(min=1), out=rows)
        sums.append(torch.cat([peak, total], 1))
    return torch.cat(sums)


def _loss_and_gradient_(logits: Tensor, labels: Tensor, vocabulary: _Vocabulary) -> tuple[Tensor, Tensor]:
    """Turn `logits` into softmax - one_hot in place; return the loss and the label's logit.

    `labels` count from this rank's first column. One all-gather on the vocabulary's group.
    """
    wide, columns, group = _wide(logits.dtype), logits.shape[1], vocabulary.group
    if vocabulary.valid < columns:
        logits[:, vocabulary.valid :].fill_(-math.inf)
    here = (labels >= 0) & (labels < vocabulary.valid)
    places = torch.arange(len(logits), device=logits.device), torch.where(here, labels, 0).long()
    if columns:
        target = torch.where(here, logits[places].to(wide), 0)
        peak, total = _softmax_(logits, vocabulary.kernel).unbind(1)
    else:
        target = total = logits.new_zeros(len(logits), dtype=wide)
        peak = torch.full_like(total, torch.finfo(wide).min)
    if comm.size(group) > 1:
        peaks, totals, targets = comm.all_gather(torch.stack([peak, total, target])[None], group).unbind(1)
        peak, target = peaks.amax(0), targets.sum(0)
        shares = totals * (peaks - peak).exp()
        total = shares.sum(0)
        logits.mul_((shares[comm.rank(group)] / total)[:, None])
    loss = (peak - target) + total.log()
    if columns:  # Subtracting 1 from a rounded probability would lose the gradient of confident tokens.
        at_label = torch.expm1(-loss).to(logits.dtype)
        # Not `scatter_`, which on a CPU copies all of a 16-bit tensor to fp32.
        logits[places] = torch.where(here, at_label, logits[:, 0])
    return loss, target


def _new_logits(hidden: Tensor, columns: int, kernel: str) -> Tensor:
    """Make room for logits. On a CPU, keep their rows from competing for a few places in the caches."""
    allows_gaps = kernel == "cpp" and _cpp.takes(hidden)
    if allows_gaps and hidden.dtype != torch.float32:  # Torch's 16-bit products might copy such a matrix.
        allows_gaps = _cpp.multiplies_faster(hidden.dtype, *hidden.shape)
    would_clash = columns > 0 and columns * hidden.itemsize % _CLASHING_BYTES == 0
    spacing = _LINE_BYTES // hidden.itemsize if allows_gaps and would_clash else 0
    return _cpp.on_huge_pages(hidden.new_empty(len(hidden), columns + spacing))[:, :columns]


def _chunk(hidden: Tensor, labels: Tensor, matrix: Tensor, vocabulary: _Vocabulary) -> tuple[Tensor, Tensor]:
    """Compute the loss of some tokens, and its gradient with respect to their logits."""
    buffer = product_into(_new_logits(hidden, len(matrix), vocabulary.kernel), hidden, matrix.T)
    loss, _ = _loss_and_gradient_(buffer, labels, vocabulary)
    return loss, buffer


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: _Vocabulary) -> Tensor:
        ctx.size, ctx.vocabulary = _chunk_tokens(hidden, weight), vocabulary
        ctx.weight = weight  # A saved tensor can come back as a copy that lacks `main_grad`.
        matrix = _multiplied_rows(weight, vocabulary.valid).to(hidden.dtype)
        (first_hidden, first_labels), *rest = zip(hidden.split(ctx.size), labels.split(ctx.size), strict=True)
        with no_autocast(hidden):  # The chunk that is kept comes last, so that no two are alive at once.
            others = [
                _chunk(its_hidden, its_labels, matrix, vocabulary)[0] for its_hidden, its_labels in rest
            ]
            loss, kept = _chunk(first_hidden, first_labels, matrix, vocabulary)
        ctx.save_for_backward(hidden, weight, labels, kept)
        return torch.cat([loss, *others])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, kept = ctx.saved_tensors
        matrix = weight[: kept.shape[1]].to(hidden.dtype)
        d_hidden = hidden.new_empty(hidden.shape) if ctx.needs_input_grad[0] else None
        d_weight = gradient_buffer(ctx.weight) if ctx.needs_input_grad[1] else None
        with no_autocast(hidden):  # `grad` scales the two [T, h] operands, not the [T, V] one.
            for first in range(0, len(hidden), ctx.size):
                some = slice(first, first + ctx.size)
                if first == 0:
                    d_logits = kept
                else:
                    d_logits = _chunk(hidden[some], labels[some], matrix, ctx.vocabulary)[1]
                if d_hidden is not None:
                    product_into(d_hidden[some], d_logits, matrix).mul_(grad[some, None])
                if d_weight is not None:
                    scaled = (hidden[some] * grad[some, None]).to(hidden.dtype)
                    add_product(d_weight[: len(matrix)], d_logits.T, scaled)
                del d_logits
        return d_hidden, for_autograd(ctx.weight, d_weight), None, None


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, group: Group, label_smoothing: float) -> Tensor:
        buffer = logits.clone(memory_format=torch.contiguous_format)
        loss, target = _loss_and_gradient_(buffer, labels, _Vocabulary(logits.shape[1], group))
        if label_smoothing:
            vocabulary = logits.shape[1] * comm.size(group)
            each = label_smoothing / (vocabulary - 1)  # Moved from the label to every id, itself included.
            total = comm.all_reduce(logits.sum(1, dtype=loss.dtype), group)
            loss += each * (vocabulary * target - total)
            here = (labels >= 0) & (labels < logits.shape[1])
            returned = (here.to(loss.dtype) * (each * vocabulary)).to(buffer.dtype)
            buffer.sub_(each).scatter_add_(1, torch.where(here, labels, 0).long()[:, None], returned[:, None])
        ctx.save_for_backward(buffer)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (d_logits,) = ctx.saved_tensors
        return torch.mul(d_logits, grad[:, None], out=torch.empty_like(d_logits)), None, None, None
