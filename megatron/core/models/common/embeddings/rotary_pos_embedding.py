"""Rotary position embeddings."""

import math

import torch
from torch import Tensor, nn

from megatron.core import _context_parallel, _device, parallel_state
from megatron.core._comm import Group
from megatron.core._errors import UserError
from megatron.core._kernels.rope import rotate
from megatron.core.transformer import TransformerConfig

__all__ = ["RotaryEmbedding", "apply_rotary_pos_emb"]


class RotaryEmbedding(nn.Module):
    """The angle by which each rotated channel turns at each position. Angles are always fp32."""

    def __init__(
        self,
        kv_channels: int,
        rotary_percent: float,
        rotary_interleaved: bool = False,
        seq_len_interpolation_factor: float | None = None,
        rotary_base: int = 10000,
        rope_scaling: bool = False,
        rope_scaling_factor: float = 8.0,
        use_cpu_initialization: bool = False,
        cp_group: Group = None,
    ) -> None:
        super().__init__()
        width = int(kv_channels * min(rotary_percent, 1.0))
        if width % 2 or not width:
            raise UserError(
                f"A head of {kv_channels} with rotary_percent {rotary_percent} rotates {width} channels; make that even."
            )
        self.rotary_interleaved = rotary_interleaved
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.cp_group = parallel_state._default_groups().cp if cp_group is None else cp_group
        frequencies = 1.0 / rotary_base ** (
            torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width
        )
        # Not a buffer, which a cast of the model to half precision would round.
        self.inv_freq = _llama3_scaled(frequencies, rope_scaling_factor) if rope_scaling else frequencies
        self._device = _device.for_new_weights(use_cpu_initialization)

    def forward(self, max_seq_len: int, offset: int = 0, packed_seq: bool = False) -> Tensor:
        """[s, 1, 1, rotated channels] for this rank's context-parallel positions, or for all if `packed_seq`."""
        positions = torch.arange(offset, offset + max_seq_len, device=self._device)
        return self._angles(_context_parallel.own_tokens(positions, 0, None if packed_seq else self.cp_group))

    def _angles(self, positions: Tensor) -> Tensor:
        self.inv_freq = self.inv_freq.to(positions.device)
        angles = torch.outer(positions.float() / (self.seq_len_interpolation_factor or 1), self.inv_freq)
        return torch.stack([angles, angles], dim=-1 if self.rotary_interleaved else -2).view(
            len(angles), 1, 1, -1
        )


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    config: TransformerConfig,
    cu_seqlens: Tensor | None = None,
    cp_group: Group = None,
) -> Tensor:
    """Rotate `t` [s, b, heads, d]; or, with `cu_seqlens`, packed sequences [tokens, heads, d]."""
    if cu_seqlens is None:
        return rotate(t, freqs, config.rotary_interleaved)
    group = parallel_state._default_groups().cp if cp_group is None else cp_group
    positions = _context_parallel.positions(
        len(t), group, None, tuple(cu_seqlens.tolist()), t.device, restart=True
    )
    return rotate(t[:, None], freqs[positions], config.rotary_interleaved)[:, 0]


def _llama3_scaled(frequencies: Tensor, factor: float) -> Tensor:
    """Channels that turn under once in 8192 positions are slowed by `factor`; over four times, not at all."""
    unscaled_share = ((8192 * frequencies / (2 * math.pi) - 1) / (4 - 1)).clamp(0, 1)
    return torch.lerp(frequencies / factor, frequencies, unscaled_share)
