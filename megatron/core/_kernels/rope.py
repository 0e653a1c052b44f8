"""The rotation of rotary position embeddings."""

import torch
from torch import Tensor

from megatron.core._kernels.backends import triton_kernel


def rotate(x: Tensor, angles: Tensor, interleaved: bool, gain: float = 1.0, backend: str = "auto") -> Tensor:
    """Turn the first n channels of `x` [s, b, heads, d] in pairs by `angles` [s, 1, 1, n].

    Pair i is channels (2i, 2i + 1) if `interleaved`, else (i, i + n/2). Both have the same angle.
    `gain` multiplies the turned channels.
    """
    if not angles.requires_grad and (kernel := triton_kernel(backend, "RoPE", x)):
        return kernel(x, angles, interleaved, gain)
    width = angles.shape[-1]
    if width < x.shape[-1]:
        turned, rest = x.split([width, x.shape[-1] - width], dim=-1)
        return torch.cat([rotate(turned, angles, interleaved, gain), rest], dim=-1)
    angles = angles[..., ::2] if interleaved else angles[..., : width // 2]
    cos, sin = (gain * angles.cos()).to(x.dtype), (gain * angles.sin()).to(x.dtype)
    pair_dim = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_dim)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], dim=pair_dim).flatten(-2)
