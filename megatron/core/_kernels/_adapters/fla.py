"""The gated delta rule through `fla-core`, the kernels of Flash Linear Attention."""

from types import ModuleType

import torch
from torch import Tensor

from megatron.core._kernels._adapters import load

LARGEST_KEY = 256
_FORGETTING = -40.0
"""The log-decay of a document's first token. It leaves 4e-18 of the state, which fp32 sums round away.

The library's `cu_seqlens` would have the host list each micro-batch's chunks.
"""


def library(device: torch.device) -> ModuleType:
    """Import the library. Before version 0.5, value heads could not share a key head."""
    return load("fla.ops.gated_delta_rule", "it", "pip install 'fla-core>=0.5'", device)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, write_logits: Tensor, places: Tensor | None
) -> Tensor:
    if places is not None:
        log_decay = log_decay.masked_fill(places[..., None] == 0, _FORGETTING)
    beta = write_logits.float().sigmoid()
    q, k, v, g, beta = (x.transpose(0, 1).contiguous() for x in (query, key, value, log_decay, beta))
    output, _ = library(key.device).chunk_gated_delta_rule(
        q, k, v, g=g, beta=beta, scale=key.shape[-1] ** -0.5, use_qk_l2norm_in_kernel=True
    )
    return output.transpose(0, 1).contiguous()
