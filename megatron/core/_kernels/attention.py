"""Softmax attention with grouped keys and values."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.core import _rng
from megatron.core._kernels._attention_cpp import CppAttention, suits_cpp
from megatron.core._kernels._autograd import autocast_input
from megatron.core._kernels.dropout import Dropout


def attention(
    query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None, scale: float, dropout: Dropout | None
) -> Tensor:
    """`query` is [b, heads, sq, d]; `key` is [b, groups, sk, d], and `value` too but of any width.

    `hidden` [b or 1, 1, sq, sk] is True where a query may not look. None is causal, with the queries at
    the last sq positions. On a GPU, dropout runs inside torch's fused kernel: its masks repeat from run
    to run, but differ between layouts.
    """
    query, key, value = map(autocast_input, (query, key, value))
    if suits_cpp(query, key, value, hidden, scale):
        return CppAttention.apply(query, key, value, hidden, scale, dropout)
    if dropout is None:
        return _fused(query, key, value, hidden, scale, 0.0)
    if query.is_cpu:
        return reference_attention(query, key, value, hidden, scale, dropout)
    with _rng.borrowed_generator(query.device) as generator:
        generator.manual_seed(_rng.derive_key(dropout.key, *dropout.origin))
        return _fused(query, key, value, hidden, scale, dropout.probability)


def reference_attention(
    query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None, scale: float, dropout: Dropout | None
) -> Tensor:
    queries, keys = query.shape[2], key.shape[2]
    if hidden is None:
        hidden = torch.ones(queries, keys, dtype=torch.bool, device=query.device).triu(1 + keys - queries)
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1).to(wide) for x in (key, value))
    scores = (query.to(wide) * scale) @ key.mT
    sees_nothing = hidden.all(-1, keepdim=True)
    weights = scores.masked_fill(hidden & ~sees_nothing, -math.inf).softmax(-1)
    used = dropout.reference(weights) if dropout else weights
    return (used @ value).masked_fill(sees_nothing, 0).to(query.dtype)


def _fused(
    query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None, scale: float, p: float
) -> Tensor:
    if query.is_cpu and (missing := query.shape[3] - value.shape[3]) > 0:
        # With narrower values, torch falls back to a kernel that stores every score.
        return _fused(query, key, F.pad(value, (0, missing)), hidden, scale, p)[..., :-missing]
    visible = None if hidden is None else ~hidden
    queries, keys = query.shape[2], key.shape[2]
    if hidden is None and queries != keys and not query.is_cuda:
        visible = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    elif hidden is None and queries != keys:
        from torch.nn.attention.bias import causal_lower_right  # Slow to import.

        visible = causal_lower_right(queries, keys)
    grouped = query.shape[1] != key.shape[1]
    if grouped and not query.is_cpu and (visible is not None or query.element_size() > 2):
        # Of the fused GPU kernels, only flash takes grouped heads, and it takes no mask and no fp32.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        grouped = False
    return F.scaled_dot_product_attention(
        query, key, value, visible, p, is_causal=visible is None, scale=scale, enable_gqa=grouped
    )
