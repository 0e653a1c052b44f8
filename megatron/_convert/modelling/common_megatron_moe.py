"""What the layers share: the context of a pass, norms and rotary positions."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from .configuration_megatron_moe import MegatronMoeConfig


class Context(NamedTuple):
    """What the layers know of a pass beside its hidden states."""

    positions: Tensor
    """[b or 1, s]."""
    mask: Tensor | None
    """[b, past + s] and false for padding, or [b, 1, s, keys] and false where a query may not look."""
    past: int
    """Tokens in the cache before this pass."""
    cache: Cache | None


def context_of(x: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache | None) -> Context:
    """Unless positions are given, padding takes none. Without a mask, a jump in them starts a document."""
    length, past = x.shape[1], 0 if cache is None else int(cache.get_seq_length())
    if mask is not None:
        is_additive = mask.ndim == 4 and mask.is_floating_point()
        mask = mask == 0 if is_additive else mask.bool()
    if positions is None and mask is not None and mask.ndim == 2:
        positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, past : past + length]
    elif positions is None:
        positions = torch.arange(past, past + length, device=x.device)[None]
    elif mask is None and not past and (jumps := positions.diff() != 1).any():
        documents = F.pad(jumps, (1, 0)).cumsum(-1)
        mask = documents[:, None, :, None] == documents[:, None, None]
    return Context(positions, None if mask is None or mask.all() else mask, past, cache)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Norm(nn.Module):
    def __init__(self, config: MegatronMoeConfig, width: int, eps: float | None = None) -> None:
        super().__init__()
        self.eps = config.layernorm_epsilon if eps is None else eps
        self.offset = float(config.layernorm_zero_centered_gamma)
        self.weight = nn.Parameter(torch.ones(width) - self.offset)
        self.bias = nn.Parameter(torch.zeros(width)) if config.normalization == "LayerNorm" else None

    def forward(self, x: Tensor) -> Tensor:
        x, gain = widened(x), widened(self.weight) + self.offset
        if self.bias is None:
            return F.rms_norm(x, gain.shape, gain, self.eps).to(self.weight.dtype)
        return F.layer_norm(x, gain.shape, gain, widened(self.bias), self.eps).to(self.weight.dtype)


def yarn_gain(config: MegatronMoeConfig, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(config.rotary_scaling_factor, 1))


def frequencies(c: MegatronMoeConfig, pairs: int, kind: str, device: torch.device) -> tuple[Tensor, float]:
    """Give each pair's radians per position, and the gain of the rotated channels."""
    pair = torch.arange(pairs, dtype=torch.float32, device=device)
    plain = 1.0 / c.rotary_base ** (pair / pairs)
    if c.use_rope_scaling:  # As Llama 3.1 does.
        unscaled_share = ((8192 * plain / (2 * math.pi) - 1) / 3).clamp(0, 1)
        return torch.lerp(plain / c.rope_scaling_factor, plain, unscaled_share), 1.0
    if kind != "yarn":
        return plain, 1.0
    first, last = (
        pairs * math.log(c.original_max_position_embeddings / (2 * math.pi * turns), c.rotary_base)
        for turns in (c.beta_fast, c.beta_slow)
    )
    if c.yarn_correction_range_round_to_int:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed_share = ((pair - first) / (last - first or 1e-3)).clamp(0, 1)
    gain = yarn_gain(c, c.mscale or 1) / yarn_gain(c, c.mscale_all_dim)
    return torch.lerp(plain, plain / c.rotary_scaling_factor, slowed_share), gain


def rotate(x: Tensor, positions: Tensor, c: MegatronMoeConfig, kind: str, interleaved: bool) -> Tensor:
    """Turn the first channels of `x` [b, s, heads, d] in pairs: neighbours, or one from each half."""
    width = int(x.shape[-1] * c.rotary_percent)
    speeds, gain = frequencies(c, width // 2, kind, x.device)
    angles = positions[..., None, None].float() / (c.rotary_seq_len_interpolation_factor or 1) * speeds
    cos, sin = (gain * angles.cos()).to(x.dtype), (gain * angles.sin()).to(x.dtype)
    pair_dim = -1 if interleaved else -2
    first, second = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_dim)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], pair_dim)
    return torch.cat([turned.flatten(-2), x[..., width:]], -1)
