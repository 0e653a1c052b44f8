"""The gated delta rule: each value head keeps a matrix, which queries read and keys correct."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._kernels import _delta_rule_chunks as chunks
from megatron.core._kernels._adapters import fla
from megatron.core._kernels._autograd import no_autocast
from megatron.core._kernels._operator import operator


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    write_logits: Tensor,
    places: Tensor | None = None,
    kernel: str = "torch",
) -> Tensor:
    """Compute what `recurrent_delta_rule` does, by chunks. The result is like `value`.

    `query` and `key` are [s, b, key heads, d] and `value` is [s, b, value heads, any width], of one dtype.
    `log_decay` and `write_logits` are [s, b, value heads]. `places` [s, b or 1] counts from 0 in each
    document, and None stands for one document a row.
    """
    if kernel == "fla":
        return fla.delta_rule(query, key, value, log_decay, write_logits, places)
    if places is None:
        places = torch.arange(len(key), device=key.device)[:, None]
    return _ChunkedDeltaRule.apply(query, key, value, log_decay, write_logits, places)


def recurrent_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    write_logits: Tensor,
    places: Tensor | None = None,
) -> Tensor:
    """Follow the definition, a token at a time. Neighbouring value heads share a key head."""
    query, key = (x / (x.square().sum(-1, keepdim=True) + chunks.NORM_EPSILON).sqrt() for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], dim=2) for x in (query, key))
    query = query * key.shape[-1] ** -0.5
    decay = log_decay.exp() if places is None else log_decay.exp() * (places > 0)[..., None]
    state = value.new_zeros(*key.shape[1:], value.shape[-1])
    outputs = []
    for q, k, v, alpha, beta in zip(query, key, value, decay, write_logits.sigmoid(), strict=True):
        state = alpha[..., None, None] * state
        correction = beta[..., None] * (v - (k[..., None] * state).sum(-2))
        state = state + k[..., None] * correction[..., None, :]
        outputs.append((q[..., None] * state).sum(-2))
    return torch.stack(outputs)


class _ChunkedDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        write_logits: Tensor,
        places: Tensor,
    ) -> Tensor:
        output, *kept = _delta_rule(query, key, value, log_decay, write_logits, places)
        ctx.save_for_backward(log_decay, write_logits, places, *kept)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        log_decay, write_logits, places, *kept = ctx.saved_tensors
        return *_delta_rule_backward(grad, kept, log_decay, write_logits, places), None


@operator(lambda _, key, value, *__: [value.new_empty(value.shape), *chunks.new_kept(key, value)])
def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, write_logits: Tensor, places: Tensor
) -> list[Tensor]:
    with no_autocast(key):
        output, kept = chunks.forward(query, key, value, log_decay, write_logits, places)
    return [output, *kept]


def _new_gradients(
    grad: Tensor, kept: list[Tensor], log_decay: Tensor, write_logits: Tensor, _: Tensor
) -> list[Tensor]:
    key = chunks.Kept(*kept).key
    of_keys = [grad.new_empty(*grad.shape[:2], key.shape[2], key.shape[-1]) for _ in range(2)]
    return of_keys + [x.new_empty(x.shape) for x in (grad, log_decay, write_logits)]


@operator(_new_gradients)
def _delta_rule_backward(
    grad: Tensor, kept: list[Tensor], log_decay: Tensor, write_logits: Tensor, places: Tensor
) -> list[Tensor]:
    with no_autocast(grad):
        return list(chunks.backward(grad, chunks.Kept(*kept), log_decay, write_logits, places))
