"""Rotary position embeddings."""

import torch
from torch import Tensor, nn

from megatron.core import parallel_state
from megatron.core._base import hardware
from megatron.core._kernels.rope import rotate
from megatron.core._parallel import comm, context_parallel, packing
from megatron.core._parallel.comm import Group
from megatron.core.transformer import TransformerConfig, _rotary

__all__ = ["RotaryEmbedding", "apply_rotary_pos_emb"]


class RotaryEmbedding(nn.Module):
    """Computes the angles of rotary position embeddings, for `apply_rotary_pos_emb`. They are always fp32."""

    def __init__(
        self,
        kv_channels: int,
        rotary_percent: float,
        rotary_interleaved: bool = False,
        seq_len_interpolation_factor: float | None = None,
        rotary_base: float = 10000,
        rope_scaling: bool = False,
        rope_scaling_factor: float = 8.0,
        use_cpu_initialization: bool = False,
        cp_group: Group = None,
    ) -> None:
        super().__init__()
        self.rotary_interleaved = rotary_interleaved
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.cp_group = parallel_state.default_groups().cp if cp_group is None else cp_group
        frequencies = _rotary.frequencies(kv_channels, rotary_percent, rotary_base)
        self.inv_freq = _rotary.llama3(frequencies, rope_scaling_factor) if rope_scaling else frequencies
        self.gain = 1.0
        self._device = hardware.for_new_weights(use_cpu_initialization)

    def forward(self, max_seq_len: int, offset: int = 0, packed_seq: bool = False) -> Tensor:
        """Return the angles [s, 1, 1, rotated channels] of this CP rank's tokens; all if `packed_seq`."""
        positions = torch.arange(offset, offset + max_seq_len, device=self._device)
        own = context_parallel.own_tokens(positions, 0, None if packed_seq else self.cp_group)
        return self.rotation(own).angles

    def rotation(self, positions: Tensor) -> _rotary.Rotation:
        """Return the angles of any `positions`, with the gain on the rotated channels."""
        self.inv_freq = self.inv_freq.to(positions.device)
        stretched = positions.float() / (self.seq_len_interpolation_factor or 1)
        return _rotary.Rotation(_rotary.angles(stretched, self.inv_freq, self.rotary_interleaved), self.gain)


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
    group = parallel_state.default_groups().cp if cp_group is None else cp_group
    sequences = packing.of_sequences(cu_seqlens.tolist(), comm.size(group), comm.rank(group), t.device)
    positions = sequences.places.narrow(0, 0, len(t))
    return rotate(t[:, None], freqs[positions], config.rotary_interleaved)[:, 0]
