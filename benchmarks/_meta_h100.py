"""Makes the meta device pass for an H100: the library takes a GPU's branches, and nothing is launched."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks._operations import Recorder

META = torch.device("meta")
SETUPS = {"fallback": "torch alone"}


@contextmanager
def h100(setup: str, recorder: Recorder) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patch.object(F, "scaled_dot_product_attention", _attention))
        stack.enter_context(patch.object(F, "rms_norm", partial(_rms_norm, recorder)))
        yield


def _attention(query: Tensor, key: Tensor, value: Tensor, *others: Any, **keywords: Any) -> Tensor:
    """On Hopper torch gives causal attention to cuDNN; on meta tensors it would spell out the scores."""
    assert keywords["is_causal"]
    return torch.ops.aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, 0.0, True)[0]


def _rms_norm(recorder: Recorder, x: Tensor, shape: Any, gain: Tensor, eps: float) -> Tensor:
    return _FusedNorm.apply(x.contiguous(), gain, recorder)


class _FusedNorm(torch.autograd.Function):
    """On a GPU torch's RMSNorm is one operation each way, on contiguous tensors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, recorder: Recorder) -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.recorder, normed = recorder, torch.empty_like(x)
        recorder.add_launch("_fused_rms_norm", "torch", [x, gain, normed])
        return normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain = ctx.saved_tensors
        d_x, d_gain = torch.empty_like(x), torch.empty_like(gain)
        ctx.recorder.add_launch(
            "_fused_rms_norm_backward", "torch", [grad.contiguous(), x, gain, d_x, d_gain]
        )
        return d_x, d_gain, None
