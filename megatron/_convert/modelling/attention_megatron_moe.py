"""Softmax attention, with grouped queries or latent keys and values."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .common_megatron_moe import Context, Norm, rotate, yarn_gain
from .configuration_megatron_moe import MegatronMoeConfig


def attention_scale(c: MegatronMoeConfig, head_size: int) -> float:
    if c.use_mup:
        return math.sqrt(c.mup_base_head_dim or 1) / head_size**c.mup_attn_scale_power
    return head_size**-0.5


class CoreAttention(nn.Module):
    def __init__(self, config: MegatronMoeConfig, layer: int, scale: float) -> None:
        super().__init__()
        self.layer, self.scale, self.dropout = layer, scale, config.attention_dropout
        self.window = config.layer_windows[layer]
        self.has_sinks = config.softmax_type != "vanilla"
        is_learned = config.softmax_type == "learnable"
        self.softmax_offset = nn.Parameter(torch.zeros(config.num_attention_heads)) if is_learned else None

    def forward(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        """[b, s, heads, d] to [b, s, heads x d]. Neighbouring query heads may share a key head."""
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        if context.cache is not None:
            places = context.past + torch.arange(key.shape[2], device=key.device)  # Version 4 needs them.
            key, value = context.cache.update(key, value, self.layer, {"cache_position": places})
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        is_causal = context.mask is None and self.window is None and query.shape[2] == key.shape[2]
        is_plain = is_causal and not self.has_sinks
        mask = None if is_plain else self.visible(query.shape[2], key.shape[2], context)
        if mask is not None and self.has_sinks:
            key, value = (F.pad(x, (0, 0, 0, 1)) for x in (key, value))
            mask = self.with_sinks(mask, query)
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout, is_plain, scale=self.scale)
        return mixed.transpose(1, 2).flatten(2)

    def with_sinks(self, visible: Tensor, query: Tensor) -> Tensor:
        """Make the mask additive. A sink is one more key and value of zeros, whose logit is in the mask."""
        rows = query.shape[:3]
        logits = query.new_zeros(()) if self.softmax_offset is None else self.softmax_offset[:, None, None]
        hidden = torch.where(visible, 0, -math.inf).to(query.dtype)
        return torch.cat([hidden.expand(*rows, -1), logits.to(query.dtype).expand(*rows, 1)], -1)

    def visible(self, queries: int, keys: int, context: Context) -> Tensor:
        places = partial(torch.arange, device=context.positions.device)
        distance = context.past + places(queries)[:, None] - places(keys)
        visible = (distance >= 0) & (distance < (self.window or math.inf))
        if (mask := context.mask) is None:
            return visible
        mask = mask if mask.ndim == 4 else mask[:, None, None]
        # Padding sees itself, so that no row of the softmax is empty.
        return visible & F.pad(mask, (0, keys - mask.shape[-1])) | (distance == 0)


class SelfAttention(nn.Module):
    """The rows of `linear_qkv` go by query group: its queries, their gates if any, its key, its value."""

    def __init__(self, config: MegatronMoeConfig, layer: int) -> None:
        super().__init__()
        self.config = c = config
        heads, groups, size = c.num_attention_heads, c.num_key_value_heads, c.kv_channels
        has_bias = c.add_bias_linear or c.add_qkv_bias
        self.shares = [heads // groups, heads // groups if c.attention_output_gate else 0, 1, 1]
        self.linear_qkv = nn.Linear(c.hidden_size, groups * sum(self.shares) * size, has_bias)
        self.q_layernorm: nn.Module = nn.Identity()
        self.k_layernorm: nn.Module = nn.Identity()
        if c.qk_layernorm_full_width:
            self.q_layernorm, self.k_layernorm = Norm(c, heads * size), Norm(c, groups * size)
        elif c.qk_layernorm:
            self.q_layernorm, self.k_layernorm = Norm(c, size), Norm(c, size)
        self.core_attention = CoreAttention(c, layer, attention_scale(c, size))
        self.linear_proj = nn.Linear(heads * size, c.hidden_size, c.add_bias_linear)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        c, kind = self.config, self.config.position_embedding_type
        by_group = self.linear_qkv(x).unflatten(-1, (c.num_key_value_heads, -1, c.kv_channels))
        query, gate, key, value = (part.flatten(2, 3) for part in by_group.split(self.shares, 3))
        normed_from = 2 if c.qk_layernorm_full_width else 3
        query = self.q_layernorm(query.flatten(normed_from)).view(query.shape)
        key = self.k_layernorm(key.flatten(normed_from)).view(key.shape)
        if kind in ("rope", "yarn"):
            query, key = (rotate(y, context.positions, c, kind, c.rotary_interleaved) for y in (query, key))
        mixed = self.core_attention(query, key, value, context)
        return self.linear_proj(mixed * gate.flatten(2).sigmoid() if c.attention_output_gate else mixed)


class LatentAttention(nn.Module):
    """A query or key head is its unrotated channels, then its rotated ones, which all key heads share."""

    def __init__(self, config: MegatronMoeConfig, layer: int) -> None:
        super().__init__()
        self.config = c = config
        heads, key_size = c.num_attention_heads, c.qk_head_dim + c.qk_pos_emb_head_dim

        def norm(width: int) -> nn.Module:
            return Norm(c, width, c.latent_layernorm_epsilon) if c.qk_layernorm else nn.Identity()

        if c.q_lora_rank is None:
            self.linear_q_proj = nn.Linear(c.hidden_size, heads * key_size, False)
        else:
            self.linear_q_down_proj = nn.Linear(c.hidden_size, c.q_lora_rank, False)
            self.q_layernorm = norm(c.q_lora_rank)
            self.linear_q_up_proj = nn.Linear(c.q_lora_rank, heads * key_size, False)
        self.linear_kv_down_proj = nn.Linear(c.hidden_size, c.kv_lora_rank + c.qk_pos_emb_head_dim, False)
        self.kv_layernorm = norm(c.kv_lora_rank)
        self.linear_kv_up_proj = nn.Linear(c.kv_lora_rank, heads * (c.qk_head_dim + c.v_head_dim), False)
        sharpening = yarn_gain(c, c.mscale_all_dim) ** 2
        self.core_attention = CoreAttention(c, layer, sharpening * attention_scale(c, key_size))
        self.linear_proj = nn.Linear(heads * c.v_head_dim, c.hidden_size, c.add_bias_linear)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        c, by_head = self.config, (self.config.num_attention_heads, -1)
        if c.q_lora_rank is None:
            queries = self.linear_q_proj(x)
        else:
            queries = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(x)))
        query, q_rotary = queries.unflatten(-1, by_head).split([c.qk_head_dim, c.qk_pos_emb_head_dim], -1)
        latent, k_rotary = self.linear_kv_down_proj(x).split([c.kv_lora_rank, c.qk_pos_emb_head_dim], -1)
        expanded = self.linear_kv_up_proj(self.kv_layernorm(latent))
        key, value = expanded.unflatten(-1, by_head).split([c.qk_head_dim, c.v_head_dim], -1)
        q_rotary, k_rotary = (
            rotate(y, context.positions, c, c.rope_type, True) for y in (q_rotary, k_rotary[:, :, None])
        )
        query = torch.cat([query, q_rotary], -1)
        key = torch.cat([key, k_rotary.expand_as(q_rotary)], -1)
        return self.linear_proj(self.core_attention(query, key, value, context))
