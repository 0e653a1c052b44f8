"""LayerNorm and RMSNorm over the last dimension, computed in the input's dtype."""

import torch.nn.functional as F
from torch import Tensor


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, gain.shape, gain.to(x.dtype), bias.to(x.dtype), eps)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, gain.shape, gain.to(x.dtype), eps)
