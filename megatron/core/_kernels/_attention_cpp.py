"""Attention in C++, with masks and keyed dropout. It stores no scores: backward computes them again."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._kernels import _cpp
from megatron.core._kernels.dropout import Dropout

_LEAST_TASKS = 16
"""With fewer key heads in all, each one's queries are split. Fixed, so that threads change no result."""
_QUERIES_PER_BLOCK = 64


def suits_cpp(query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None, scale: float) -> bool:
    (batch, heads, queries, size), (_, groups, keys, _) = query.shape, key.shape
    masks = (batch, 1, queries, keys), (1, 1, queries, keys)
    return (
        _cpp.takes(query, key, value)
        and scale > 0
        and heads % groups == 0
        and key.shape == (batch, groups, keys, size)
        and value.shape[:-1] == key.shape[:-1]
        and (hidden is None or (hidden.is_cpu and hidden.dtype == torch.bool and hidden.shape in masks))
    )


class CppAttention(torch.autograd.Function):
    """Takes what `attention` does. Results lie in memory as [s, b, heads, d], which is how they are used."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None, *settings: Any
    ) -> Tensor:
        output = _new_heads(query, *query.shape[:3], value.shape[3])
        sums = query.new_empty(2, *query.shape[:3], dtype=torch.float32)
        _run("attention", (query, key, value, output, sums, hidden), *settings)
        ctx.save_for_backward(query, key, value, output, sums, hidden)
        ctx.settings = settings
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        query, key, value = saved[:3]
        parts = _parts(query, key)
        like = key if parts == 1 else key.new_empty(0, dtype=torch.float32)
        d_query = _new_heads(query, *query.shape)
        d_pair = [_new_heads(like, parts * len(x), *x.shape[1:]) for x in (key, value)]
        gradients = tuple(map(_cpp.strided, (_cpp.with_contiguous_rows(grad), d_query, *d_pair)))
        scale, dropout = ctx.settings
        _run("attention_backward", saved, scale, dropout, gradients)
        if parts > 1:
            d_pair = [x.unflatten(0, (parts, -1)).sum(0).to(key.dtype) for x in d_pair]
        return d_query, *d_pair, None, None, None


def _new_heads(like: Tensor, *shape: int) -> Tensor:
    return torch.empty_permuted(shape, (2, 0, 1, 3), dtype=like.dtype, device=like.device)


def _parts(query: Tensor, key: Tensor) -> int:
    blocks = query.shape[1] // key.shape[1] * query.shape[2] // _QUERIES_PER_BLOCK
    return max(1, min(_LEAST_TASKS // (len(key) * key.shape[1]), blocks))


def _run(kernel: str, tensors: tuple, scale: float, dropout: Dropout | None, *more: Any) -> None:
    query, key, value, output, sums, hidden = tensors
    sizes = *query.shape, *value.shape[1:], _parts(query, key)
    heads = (_cpp.strided(_cpp.with_contiguous_rows(x)) for x in (query, key, value, output))
    mask = (None, 0) if hidden is None else (hidden.mT.contiguous(), hidden[0].numel() * (len(hidden) > 1))
    drops = dropout.for_cpp((*query.shape[:3], key.shape[2])) if dropout else (None, None, 0, 1.0)
    workspace = _cpp.workspace_for("attention", *key.shape[2:], value.shape[3])
    _cpp.run(kernel, (*sizes, scale, *heads, *sums.contiguous(), *mask, drops), *more, workspace=workspace)
