"""How fast each pair of rotary channels turns, and the ways of slowing it for longer sequences."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core.transformer.transformer_config import TransformerConfig


class Rotation(NamedTuple):
    angles: Tensor
    """[s, 1, 1, rotated channels], in fp32."""
    gain: float = 1.0
    """Multiplies the rotated channels."""


def angles(positions: Tensor, frequencies: Tensor, interleaved: bool) -> Tensor:
    by_pair = torch.outer(positions.float(), frequencies)
    return torch.stack([by_pair, by_pair], dim=-1 if interleaved else -2).flatten(1)[:, None, None]


def frequencies(channels: int, percent: float, base: float) -> Tensor:
    """Return the radians per position, in fp32. Keep them out of buffers, which a cast would round."""
    width = int(channels * min(percent, 1.0))
    if width % 2 or width <= 0:
        raise UserError(f"--rotary-percent {percent} of {channels} channels rotates {width}; make that even.")
    return 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width)


def llama3(frequencies: Tensor, factor: float) -> Tensor:
    """Slow by `factor` the pairs that turn under once in 8192 positions; over four times, not at all."""
    unscaled_share = ((8192 * frequencies / (2 * math.pi) - 1) / (4 - 1)).clamp(0, 1)
    return torch.lerp(frequencies / factor, frequencies, unscaled_share)


def yarn(frequencies: Tensor, base: float, config: TransformerConfig) -> tuple[Tensor, float]:
    """Return the frequencies as YaRN slows them, and its gain.

    Pairs that turn under `beta_slow` times in the original context are slowed by the scaling factor; over
    `beta_fast` times, not at all.
    """

    def setting(name: str) -> Any:  # Megatron's users attach these to a config as `yarn_<name>`.
        return getattr(config, f"yarn_{name}", getattr(config, name))

    pairs, factor = len(frequencies), setting("rotary_scaling_factor")
    first, last = (
        pairs * math.log(setting("original_max_position_embeddings") / (2 * math.pi * turns), base)
        for turns in (setting("beta_fast"), setting("beta_slow"))
    )
    if config.yarn_correction_range_round_to_int:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed_share = ((torch.arange(pairs, device="cpu") - first) / (last - first or 1e-3)).clamp(0, 1)
    gain = yarn_gain(factor, setting("mscale") or 1) / yarn_gain(factor, setting("mscale_all_dim") or 0)
    return torch.lerp(frequencies, frequencies / factor, slowed_share.float()), gain


def yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
