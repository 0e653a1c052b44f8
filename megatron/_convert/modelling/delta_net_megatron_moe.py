"""Gated DeltaNet: linear attention in which each value head keeps a matrix that its keys correct."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from .common_megatron_moe import Context, widened
from .configuration_megatron_moe import CACHES_RECURRENCES, MegatronMoeConfig

CHUNK = 64


def document_places(context: Context, length: int) -> Tensor:
    """Count the earlier tokens of each token's document, as [b or 1, s]. Padding belongs to none."""
    mask, past = context.mask, context.past
    if mask is None:
        return torch.arange(past, past + length, device=context.positions.device)[None]
    if mask.ndim == 2:
        places = (mask.cumsum(-1) - 1).clamp(min=0)
        is_whole = (mask[:, 1:] & ~mask[:, :-1] & (places[:, 1:] > 0)).logical_not()
        places = places[:, past : past + length]
    else:
        seen = mask[:, 0].tril(past)
        places = (seen.sum(-1) - 1).clamp(min=0)
        keys = torch.arange(seen.shape[-1], device=mask.device)
        queries = past + torch.arange(length, device=mask.device)
        is_padding = ~seen.diagonal(past, 1, 2)
        is_whole = (~seen | (keys >= (queries - places)[..., None])).all(-1) | is_padding
    if not is_whole.all():
        raise ValueError("Linear attention cannot skip tokens; put padding before or after the text.")
    return places


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, places: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Give a chunk's output and the state after it. All but the state are [b, heads, tokens, width or 1].

    Token by token it is S = exp(log_decay) S;  S = S + beta k (v - S'k)';  output = S'q.
    """
    index = torch.arange(q.shape[2], device=q.device)[:, None]
    sees = (index >= index.T) & (index - index.T <= places)
    sums = log_decay.cumsum(2)
    between = (sums - sums.mT).masked_fill(~sees, -math.inf).exp()
    from_start = sums.exp() * (places > index)
    wanted = beta * (v - from_start * (k @ state))
    overlaps = beta * between * (k @ k.mT)
    written = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
    output = from_start * (q @ state) + (between * (q @ k.mT)) @ written
    return output, from_start[:, :, -1:] * state + (between[:, :, -1:] * k.mT) @ written


class GatedDeltaNet(nn.Module):
    """The rows of `in_proj` are all q, k, v, z, b and a, and the channels of `conv1d` all q, k and v."""

    def __init__(self, config: MegatronMoeConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        c, heads = config, config.linear_num_value_heads
        keys, values = c.linear_num_key_heads * c.linear_key_head_dim, heads * c.linear_value_head_dim
        self.widths = [keys, keys, values, values, heads, heads]
        channels = sum(self.widths[:3])
        self.in_proj = nn.Linear(c.hidden_size, sum(self.widths), False)
        self.conv1d = nn.Conv1d(channels, channels, c.linear_conv_kernel_dim, groups=channels, bias=False)
        self.dt_bias = nn.Parameter(torch.ones(heads))
        self.A_log = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())
        self.out_norm = nn.RMSNorm(c.linear_value_head_dim, c.layernorm_epsilon)
        self.out_proj = nn.Linear(values, c.hidden_size, False)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        c, cache = self.config, context.cache
        if cache is not None and not CACHES_RECURRENCES:
            raise ValueError("This transformers has no cache for linear attention; pass use_cache=False.")
        places = document_places(context, x.shape[1])
        state = None if cache is None else cache.get_recurrent_state(self.layer)  # Before any update.
        qkv, z, b, a = self.in_proj(x).split([sum(self.widths[:3]), *self.widths[3:]], -1)
        q, k, v = F.silu(self.convolve(qkv, places, cache)).split(self.widths[:3], -1)
        q, k = self.unit_heads(q) / math.sqrt(c.linear_key_head_dim), self.unit_heads(k)
        v = v.unflatten(-1, (c.linear_num_value_heads, -1))
        log_decay = -widened(self.A_log).exp() * F.softplus(widened(a) + self.dt_bias)
        inputs = q, k, v, log_decay[..., None], widened(b).sigmoid()[..., None], places[..., None, None]
        with torch.autocast(x.device.type, enabled=False):
            mixed = self.recur([y.transpose(1, 2) for y in inputs], state, cache).transpose(1, 2)
        return self.out_proj(self.out_norm(mixed.to(x.dtype)).flatten(2) * F.silu(z))

    def convolve(self, x: Tensor, places: Tensor, cache: Cache | None) -> Tensor:
        """[b, s, channels] to the same, in at least fp32. No tap reaches beyond its document."""
        length, taps = x.shape[1], widened(self.conv1d.weight[:, 0]).T.flip(0)
        if cache is not None:
            x = cache.update_conv_state(x.mT, self.layer, conv_kernel_size=len(taps)).mT
        x = F.pad(widened(x), (0, 0, len(taps), 0))
        total = torch.zeros_like(x[:, -length:])
        for distance, tap in enumerate(taps):
            earlier = x[:, : x.shape[1] - distance][:, -length:]
            total = total + earlier * tap * (places[..., None] >= distance)
        return total

    def unit_heads(self, x: Tensor) -> Tensor:
        """Give each value head its key head, which neighbours share, at unit length."""
        c = self.config
        x = x.unflatten(-1, (c.linear_num_key_heads, -1))
        x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return x.repeat_interleave(c.linear_num_value_heads // c.linear_num_key_heads, 2)

    def recur(self, inputs: list[Tensor], state: Tensor | None, cache: Cache | None) -> Tensor:
        """Go by chunks, but one by one through the last tokens if the cache may have to take them back."""
        _, k, v, *_ = inputs
        length = k.shape[2]
        singly = 0 if cache is None else min(cache.get_recurrent_states_to_keep(self.layer), length)
        starts = [*range(0, length - singly, CHUNK), *range(length - singly, length)]
        state = v.new_zeros(*k.shape[:2], k.shape[3], v.shape[3]) if state is None else state.clone()
        outputs: list[Tensor] = []
        states: list[Tensor] = []
        for q, k, v, log_decay, beta, places in zip(
            *(y.tensor_split(starts[1:], 2) for y in inputs), strict=True
        ):
            output, state = delta_rule(q, k, v, log_decay, beta, places, state)
            outputs.append(output)
            states = [*states, state][-singly - 1 :]
        if cache is not None:
            cache.update_recurrent_state(states, self.layer)
        return torch.cat(outputs, 2)
