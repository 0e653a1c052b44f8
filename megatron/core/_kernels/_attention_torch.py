"""Attention in plain torch, for any device and dtype."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron.core._base import rng
from megatron.core._kernels._attention_types import (
    UNLIMITED,
    Attended,
    Heads,
    Settings,
    no_random_state,
    seeded_for,
)
from megatron.core._kernels._autograd import no_autocast

QUERIES_PER_BLOCK = 128


class _Block(NamedTuple):
    queries: slice
    keys: slice
    hidden: Tensor
    dropped: Tensor | None


class BlockAttention:
    """Takes a fixed number of queries at a time, so no tensor grows faster than the sequence."""

    def __init__(self, has_all_keys: bool = True) -> None:
        """Without all keys of a softmax, backward needs its whole output, as the other kernels always do."""
        self._has_all_keys = has_all_keys

    def forward(self, heads: Heads, settings: Settings) -> Attended:
        query, key, value = map(_by_row_and_head, heads)
        output = heads.query.new_empty(*heads.query.shape[:3], value.shape[3])
        statistics = query.new_empty(query.shape[:3])
        with no_autocast(query):
            for block in _blocks(heads, settings):
                scores = _scores(query, key, block, settings.scale)
                log_sums = scores.logsumexp(-1)
                used = _drop(_weights(scores, log_sums), block, settings)
                statistics[:, :, block.queries] = log_sums
                output[block.queries] = _product(used, value[:, :, block.keys]).permute(2, 0, 1, 3)
        return Attended(output, statistics, no_random_state(output))

    def backward(self, heads: Heads, settings: Settings, attended: Attended, grad: Tensor) -> Heads:
        query, key, value = map(_by_row_and_head, heads)
        grad = _by_row_and_head(grad)
        groups = key.shape[1]
        d_query, d_key, d_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        with no_autocast(query):
            for block in _blocks(heads, settings):
                scores = _scores(query, key, block, settings.scale)
                weights = _weights(scores, attended.statistics[:, :, block.queries])
                used = _drop(weights, block, settings)
                d_output = grad[:, :, block.queries]
                d_value[:, :, block.keys] += _by_group(used, groups).mT @ _by_group(d_output, groups)

                d_scores = _product(d_output, value[:, :, block.keys].mT).mul_(used)
                if self._has_all_keys:
                    means = d_scores.sum(-1, keepdim=True)
                else:
                    output = _by_row_and_head(attended.output[block.queries])
                    means = (d_output * output).sum(-1, keepdim=True)
                d_scores.addcmul_(weights, means, value=-1).mul_(settings.scale)
                d_query[:, :, block.queries] = _product(d_scores, key[:, :, block.keys])
                own_queries = _by_group(query[:, :, block.queries], groups)
                d_key[:, :, block.keys] += _by_group(d_scores, groups).mT @ own_queries
        gradients = (
            x.permute(2, 0, 1, 3).to(heads.query.dtype).contiguous() for x in (d_query, d_key, d_value)
        )
        return Heads(*gradients)


def _by_row_and_head(x: Tensor) -> Tensor:
    return x.permute(1, 2, 0, 3).to(torch.promote_types(x.dtype, torch.float32)).contiguous()


def _by_group(x: Tensor, groups: int) -> Tensor:
    """Map [b, heads, n, m] to [b, groups, n x the heads of a group, m]."""
    return x.unflatten(1, (groups, x.shape[1] // groups)).flatten(2, 3)


def _product(of_heads: Tensor, of_groups: Tensor) -> Tensor:
    product = _by_group(of_heads, of_groups.shape[1]) @ of_groups
    return product.view(*of_heads.shape[:3], of_groups.shape[3])


def _scores(query: Tensor, key: Tensor, block: _Block, scale: float) -> Tensor:
    scores = _product(query[:, :, block.queries] * scale, key[:, :, block.keys].mT)
    return scores.masked_fill_(block.hidden, -torch.inf)


def _weights(scores: Tensor, log_sums: Tensor) -> Tensor:
    """Turn scores into weights, in place. A query that sees nothing gets zeros."""
    return scores.sub_(log_sums.masked_fill(log_sums.isneginf(), 0)[..., None]).exp_()


def _drop(weights: Tensor, block: _Block, settings: Settings) -> Tensor:
    if settings.dropout is None or block.dropped is None:
        return weights
    return weights.masked_fill(block.dropped, 0).div_(1 - settings.dropout.probability)


def _blocks(heads: Heads, settings: Settings) -> Iterator[_Block]:
    queries, rows, count, _ = heads.query.shape
    keys, device = len(heads.key), heads.query.device
    seen, dropout = settings.visibility, settings.dropout
    firsts, ends = seen.key_ranges(queries, keys, device)
    numbers = torch.arange(keys, dtype=torch.int32, device=device)
    for start in range(0, queries, QUERIES_PER_BLOCK):
        own = slice(start, min(start + QUERIES_PER_BLOCK, queries))
        reach = _reach(own, keys - queries, settings)
        hidden = _outside(numbers[reach], firsts[:, own], ends[:, own])
        if seen.hidden is not None:
            hidden = hidden | seen.hidden[:, :, own, reach]
        dropped = None
        if dropout is not None:
            samples, head_numbers, positions, key_positions = dropout.coordinates(rows, count)
            dropped = rng.bernoulli(
                dropout.probability, dropout.key, samples, head_numbers, positions[own], key_positions[reach]
            )
        yield _Block(own, reach, hidden, dropped)


def _reach(queries: slice, surplus_keys: int, settings: Settings) -> slice:
    """Return the keys that these queries may see, from shapes alone: the device is never read."""
    seen = settings.visibility
    if seen.own_keys is not None:
        return slice(None)
    # A query's own key is ahead of it by the surplus; in spans, by anything from 0 to that.
    least_ahead = surplus_keys if seen.spans is None else 0
    first = 0 if seen.left == UNLIMITED else max(queries.start + least_ahead - seen.left, 0)
    end = None if seen.right == UNLIMITED else max(queries.stop + surplus_keys + seen.right, 0)
    return slice(first, end)


def _outside(keys: Tensor, firsts: Tensor, ends: Tensor) -> Tensor:
    """Mark the keys outside each query's range, as [b or 1, 1, queries, keys]."""
    return ((keys < firsts[..., None]) | (keys >= ends[..., None]))[:, None]


def suits_sdpa(heads: Heads, settings: Settings) -> bool:
    """Say whether torch's own fused attention can do this without storing the scores or making a mask."""
    query, key, value = heads
    seen = settings.visibility
    is_whole_mask = seen.hidden is not None and seen.left == seen.right == UNLIMITED
    is_plain_square = seen.is_plain and len(query) == len(key)
    if not (is_whole_mask or is_plain_square):
        return False
    if query.is_cpu:
        return settings.dropout is None and value.shape[3] == key.shape[3]
    if settings.dropout is not None and torch.compiler.is_compiling():  # Seeding cannot be traced.
        return False
    return query.dtype != torch.float64 and key.shape[3] % 8 == 0 and value.shape[3] % 8 == 0


def sdpa(heads: Heads, settings: Settings) -> Tensor:
    query, key, value = (x.permute(1, 2, 0, 3) for x in heads)
    hidden, dropout = settings.visibility.hidden, settings.dropout
    visible = None if hidden is None else ~hidden
    sharers = query.shape[1] // key.shape[1]
    if sharers > 1 and not query.is_cpu:
        # This is for fp32, masks and old cards. The one fused kernel that takes them has no grouped heads.
        key, value = key.repeat_interleave(sharers, dim=1), value.repeat_interleave(sharers, dim=1)
    with _plain_backends(query), seeded_for(dropout, query.device):
        output = F.scaled_dot_product_attention(
            query,
            key,
            value,
            visible,
            dropout_p=0.0 if dropout is None else dropout.probability,
            is_causal=visible is None,
            scale=settings.scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )
    return output.permute(2, 0, 1, 3)


def _plain_backends(query: Tensor) -> AbstractContextManager:
    """Keep torch from cuDNN, which plans anew for each length, and flash, which may have failed its proof."""
    if query.is_cpu:
        return nullcontext()
    return sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
