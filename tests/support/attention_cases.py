"""Attention with every score stored, and with masks written from the definitions: the oracle of its tests."""

import torch

from megatron.core._base import rng


def dense_attention(query, key, value, hidden, scale, dropped=None, probability=0.0, sinks=None):
    """[s, b, heads, d] in and out, and the log-sum-exp. `hidden` broadcasts to [b, heads, queries, keys]."""
    sharers = query.shape[2] // key.shape[2]
    key, value = (x.repeat_interleave(sharers, dim=2) for x in (key, value))
    scores = torch.einsum("qbhd,kbhd->bhqk", query, key) * scale
    sees_nothing = hidden.all(-1, keepdim=True)
    weights = scores.masked_fill(hidden & ~sees_nothing, -torch.inf).softmax(-1).masked_fill(sees_nothing, 0)
    if sinks is not None:
        further = sinks[:, None, None].expand(*scores.shape[:3], 1)
        weights = torch.cat([scores.masked_fill(hidden, -torch.inf), further], -1).softmax(-1)[..., :-1]
    if dropped is not None:
        weights = weights.masked_fill(dropped, 0) / (1 - probability)
    log_sums = scores.detach().masked_fill(hidden, -torch.inf).logsumexp(-1)
    return torch.einsum("bhqk,kbhd->qbhd", weights, value), log_sums


def outside_window(queries, keys, left=-1, right=0):
    """[queries, keys], for queries that are the last tokens."""
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    return ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))


def document_starts(length, *cuts_of_rows):
    """[b, s], for rows whose documents begin at 0 and at these positions."""
    return torch.tensor(
        [[max(c for c in (0, *cuts) if c <= i) for i in range(length)] for cuts in cuts_of_rows]
    )


def other_documents(starts):
    """[b, 1, s, s]."""
    length = starts.shape[1]
    return ((starts[:, :, None] != starts[:, None, :]) | outside_window(length, length))[:, None]


def keyed_mask(dropout, rows, heads):
    samples = torch.arange(rows)[:, None, None, None] + dropout.first_sample
    head_numbers = torch.arange(heads)[:, None, None] + dropout.first_head
    coordinates = samples, head_numbers, dropout.query_positions[:, None], dropout.key_positions
    return rng.bernoulli(dropout.probability, dropout.key, *coordinates)
