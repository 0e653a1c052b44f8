"""How the rows of one of our tensors are dealt out to theirs.

A cut only moves rows, so cutting the rows' numbers tells an import where each one belongs.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megatron.core.models.gpt._config import GPTConfig

Cut = Callable[[Tensor, GPTConfig], Sequence[Tensor]]


def queries_keys_values(ours: Tensor, c: GPTConfig) -> list[Tensor]:
    """Our groups have queries, any gates, a key and a value. Their gates each follow their query."""
    heads = ours.unflatten(0, (c.num_query_groups, -1, c.kv_channels))
    queries = heads[:, :-2].unflatten(1, (-1, c.num_attention_heads // c.num_query_groups)).transpose(1, 2)
    return [queries.flatten(0, 3), heads[:, -2].flatten(0, 1), heads[:, -1].flatten(0, 1)]


def queries_keys_values_as_one(ours: Tensor, c: GPTConfig) -> list[Tensor]:
    return [torch.cat(queries_keys_values(ours, c))]


def gate_and_up_in_turns(ours: Tensor, _: GPTConfig) -> list[Tensor]:
    return [torch.stack(ours.chunk(2), 1).flatten(0, 1)]


def _delta_net_segments(c: GPTConfig) -> list[int]:
    """Count the rows of q, k, v, z, b and a."""
    keys, heads = c.linear_num_key_heads * c.linear_key_head_dim, c.linear_num_value_heads
    return [keys, keys, heads * c.linear_value_head_dim, heads * c.linear_value_head_dim, heads, heads]


def qkv_z_b_a(ours: Tensor, c: GPTConfig) -> Sequence[Tensor]:
    segments = _delta_net_segments(c)
    return ours.split([sum(segments[:3]), *segments[3:]])


def qkvz_ba_by_key_head(ours: Tensor, c: GPTConfig) -> list[Tensor]:
    by_head = [rows.unflatten(0, (c.linear_num_key_heads, -1)) for rows in ours.split(_delta_net_segments(c))]
    return [torch.cat(parts, 1).flatten(0, 1) for parts in (by_head[:4], by_head[4:])]
