"""Attention on a GPU, in one fused call each way: through torch's flash kernel, or cuDNN.

The flash kernel is called below `varlen_attn`, which has no dropout. It takes grouped heads, and aligns a
causal mask and a window with the last key.
"""

from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.core._kernels._attention_types import (
    UNLIMITED,
    Attended,
    Heads,
    Settings,
    no_random_state,
    seeded_for,
)
from megatron.core._kernels._deterministic import deterministic_mode

LARGEST_HEAD = 256
_ALIGNMENT = 8
"""In 16-bit elements: the kernels load 16 bytes at a time."""
_MOST_CUDNN_PLANS = 4


class FlashCall(NamedTuple):
    """Without offsets, the tensors that go with it are [1, s, heads, d]. With them, [s, heads, d]."""

    query_offsets: Tensor | None
    key_offsets: Tensor | None
    most_queries: int
    most_keys: int
    left: int
    right: int
    """0 is causal. Otherwise there is no limit on either side."""
    scale: float
    dropout: float
    deterministic: bool


class FlashKernel:
    """Lays the heads out for any of the flash kernels.

    All rows have the same spans, so the rows can pass as further heads. From [s, b, heads, d] that takes no
    copy, and each query head still finds its own group.
    """

    def attend(self, heads: Heads, call: FlashCall) -> Attended:
        raise NotImplementedError

    def differentiate(self, heads: Heads, call: FlashCall, attended: Attended, grad: Tensor) -> Heads:
        raise NotImplementedError

    def widths(self, key_size: int, value_size: int) -> tuple[int, int]:
        """Return the widths to which keys and values are padded."""
        width = -(-max(key_size, value_size) // _ALIGNMENT) * _ALIGNMENT
        return width, width

    def forward(self, heads: Heads, settings: Settings) -> Attended:
        queries, rows, count, _ = heads.query.shape
        call = _call(heads, settings)
        with seeded_for(settings.dropout, heads.query.device):
            output, log_sums, random_state = self.attend(self._fold_heads(heads, call), call)
        output = _unfold(output, (queries, rows, count, heads.value.shape[3]))
        return Attended(output, log_sums.view(rows, count, queries), random_state)

    def backward(self, heads: Heads, settings: Settings, attended: Attended, grad: Tensor) -> Heads:
        call = _call(heads, settings)
        folded = self._fold_heads(heads, call)
        output, grad = (_fold(x, folded.value.shape[-1], call) for x in (attended.output, grad))
        log_sums = attended.statistics.flatten(0, 1)
        if call.query_offsets is None:
            log_sums = log_sums[None]
        gradients = self.differentiate(folded, call, Attended(output, log_sums, attended.random_state), grad)
        return Heads(*(_unfold(gradient, x.shape) for gradient, x in zip(gradients, heads, strict=True)))

    def _fold_heads(self, heads: Heads, call: FlashCall) -> Heads:
        query, key, value = heads
        key_width, value_width = self.widths(key.shape[3], value.shape[3])
        return Heads(
            _fold(query, key_width, call), _fold(key, key_width, call), _fold(value, value_width, call)
        )


def _call(heads: Heads, settings: Settings) -> FlashCall:
    spans = settings.visibility.spans
    query_offsets = key_offsets = None
    most_queries, most_keys = len(heads.query), len(heads.key)
    if spans is not None:
        count, most_queries, most_keys = spans.sizes.tolist()
        query_offsets, key_offsets = spans.offsets[:, : count + 1]
    left = settings.visibility.left
    return FlashCall(
        query_offsets,
        key_offsets,
        most_queries,
        most_keys,
        left=left if left < most_keys else UNLIMITED,
        right=settings.visibility.right,
        scale=settings.scale,
        dropout=0.0 if settings.dropout is None else settings.dropout.probability,
        deterministic=settings.deterministic or torch.are_deterministic_algorithms_enabled(),
    )


def _fold(x: Tensor, width: int, call: FlashCall) -> Tensor:
    if x.shape[3] < width:
        x = F.pad(x, (0, width - x.shape[3]))
    folded = _aligned(x.flatten(1, 2))
    return folded[None] if call.query_offsets is None else folded


def _unfold(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x[..., : shape[3]].contiguous().view(shape)


def _aligned(x: Tensor) -> Tensor:
    """Copy `x` if it is misaligned, which would be an illegal access: torch checks only the last stride."""
    steps = x.storage_offset(), *x.stride()[:-1]
    if x.stride(-1) == 1 and 0 not in x.stride() and all(step % _ALIGNMENT == 0 for step in steps):
        return x
    return x.clone(memory_format=torch.contiguous_format)


class TorchFlash(FlashKernel):
    def attend(self, heads: Heads, call: FlashCall) -> Attended:
        output, log_sums, random_state, _, _ = torch.ops.aten._flash_attention_forward(
            heads.query,
            heads.key,
            heads.value,
            call.query_offsets,
            call.key_offsets,
            call.most_queries,
            call.most_keys,
            dropout_p=call.dropout,
            is_causal=call.right == 0,
            return_debug_mask=False,
            scale=call.scale,
            window_size_left=call.left,
            window_size_right=call.right,
        )
        if not call.dropout:
            return Attended(output, log_sums, no_random_state(output))
        return Attended(output, log_sums, random_state.view(torch.int64))

    def differentiate(self, heads: Heads, call: FlashCall, attended: Attended, grad: Tensor) -> Heads:
        random_state = attended.random_state.view(torch.uint64)
        # The kernel has no argument for summing in a fixed order.
        with deterministic_mode(warn_only=False) if call.deterministic else nullcontext():
            gradients = torch.ops.aten._flash_attention_backward(
                grad,
                heads.query,
                heads.key,
                heads.value,
                attended.output,
                attended.statistics,
                call.query_offsets,
                call.key_offsets,
                call.most_queries,
                call.most_keys,
                dropout_p=call.dropout,
                is_causal=call.right == 0,
                rng_state=random_state,
                unused=random_state.new_empty(()),
                scale=call.scale,
                window_size_left=call.left,
                window_size_right=call.right,
            )
        return Heads(*gradients)


class CudnnAttention:
    """Runs plain causal attention in training.

    cuDNN builds a plan for each shape, so it gets the first few. A program whose lengths keep changing then
    goes on with torch's flash kernel.
    """

    def __init__(self) -> None:
        self._planned: set[tuple[torch.Size, ...]] = set()
        self._flash = TorchFlash()

    def forward(self, heads: Heads, settings: Settings) -> Attended:
        if not self._has_plan(heads):
            return self._flash.forward(heads, settings)
        query, key, value = map(_by_row_and_head, heads)
        output, log_sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            query, key, value, attn_bias=None, compute_log_sumexp=True, is_causal=True, scale=settings.scale
        )
        output = output.permute(2, 0, 1, 3).contiguous()
        return Attended(output, log_sums.view(query.shape[:3]), no_random_state(output))

    def backward(self, heads: Heads, settings: Settings, attended: Attended, grad: Tensor) -> Heads:
        if not self._has_plan(heads):
            return self._flash.backward(heads, settings, attended, grad)
        query, key, value = map(_by_row_and_head, heads)
        seed, offset = attended.random_state
        gradients = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            _by_row_and_head(grad.contiguous()),
            query,
            key,
            value,
            _by_row_and_head(attended.output),
            attended.statistics[..., None],
            philox_seed=seed,
            philox_offset=offset,
            attn_bias=None,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=len(heads.query),
            max_k=len(heads.key),
            dropout_p=0.0,
            is_causal=True,
            scale=settings.scale,
        )
        return Heads(*(gradient.permute(2, 0, 1, 3).contiguous() for gradient in gradients))

    def _has_plan(self, heads: Heads) -> bool:
        shapes = tuple(x.shape for x in heads)
        if len(self._planned) < _MOST_CUDNN_PLANS:
            self._planned.add(shapes)
        return shapes in self._planned


def _by_row_and_head(x: Tensor) -> Tensor:
    return _aligned(x).permute(1, 2, 0, 3)
