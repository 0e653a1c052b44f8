"""LayerNorm and RMSNorm over the last dimension, computed in the input's dtype."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from megatron.core import _device
from megatron.core._kernels._adapters import apex


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, gain.shape, gain.to(x.dtype), bias.to(x.dtype), eps)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, gain.shape, gain.to(x.dtype), eps)


def choose_norms(kernel: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The two above, or those of the back end that was asked for."""
    return apex.checked_norms(_device.accelerator()) if kernel == "apex" else (layer_norm, rms_norm)
