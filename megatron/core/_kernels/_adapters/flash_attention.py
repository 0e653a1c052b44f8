"""Attention through the FlashAttention packages, where they are installed."""

from types import ModuleType

import torch
from torch import Tensor

from megatron.core._base.errors import require
from megatron.core._kernels._attention_flash import FlashCall, FlashKernel
from megatron.core._kernels._attention_types import Attended, Heads, no_random_state


class FlashAttention3(FlashKernel):
    """Runs on Hopper, without dropout. It calls the operators, as the Python functions keep changing."""

    def load(self) -> None:
        require(
            "flash_attn_interface", needed_for="it", install="build hopper/ of the FlashAttention repository"
        )

    def widths(self, key_size: int, value_size: int) -> tuple[int, int]:
        is_latent = (key_size, value_size) == (192, 128)  # The one unequal pair that it is tuned for.
        return (key_size, value_size) if is_latent else super().widths(key_size, value_size)

    def attend(self, heads: Heads, call: FlashCall) -> Attended:
        self.load()
        output, log_sums, *_ = torch.ops.flash_attn_3.fwd(*heads, num_splits=1, **self._keywords(call))
        return Attended(output, log_sums, no_random_state(output))

    def differentiate(self, heads: Heads, call: FlashCall, attended: Attended, grad: Tensor) -> Heads:
        gradients = _new_gradients(heads)
        torch.ops.flash_attn_3.bwd(
            grad,
            *heads,
            attended.output,
            attended.statistics,
            *gradients,
            deterministic=call.deterministic,
            **self._keywords(call),
        )
        return gradients

    @staticmethod
    def _keywords(call: FlashCall) -> dict:
        window = {
            "is_causal": call.right == 0,
            "window_size_left": call.left,
            "window_size_right": call.right,
        }
        return {"softmax_scale": call.scale} | window | _offsets(call)


class FlashAttention2(FlashKernel):
    """Runs the package from version 2.7 on, whose forward and backward are separate operators."""

    def load(self) -> ModuleType:
        install = "pip install 'flash-attn>=2.7' --no-build-isolation"
        return require("flash_attn.flash_attn_interface", needed_for="it", install=install)

    def attend(self, heads: Heads, call: FlashCall) -> Attended:
        name = "_flash_attn_forward" if call.query_offsets is None else "_flash_attn_varlen_forward"
        function = getattr(self.load(), name)
        output, log_sums, _, random_state = function(*heads, return_softmax=False, **self._keywords(call))
        return Attended(output, log_sums, random_state)

    def differentiate(self, heads: Heads, call: FlashCall, attended: Attended, grad: Tensor) -> Heads:
        name = "_flash_attn_backward" if call.query_offsets is None else "_flash_attn_varlen_backward"
        gradients = _new_gradients(heads)
        getattr(self.load(), name)(
            grad,
            *heads,
            attended.output,
            attended.statistics,
            *gradients,
            deterministic=call.deterministic,
            rng_state=attended.random_state,
            **self._keywords(call),
        )
        return gradients

    @staticmethod
    def _keywords(call: FlashCall) -> dict:
        window = {"causal": call.right == 0, "window_size_left": call.left, "window_size_right": call.right}
        unused = {"softcap": 0.0, "alibi_slopes": None}
        return {"dropout_p": call.dropout, "softmax_scale": call.scale} | window | unused | _offsets(call)


def _offsets(call: FlashCall) -> dict:
    if call.query_offsets is None:
        return {}
    return {
        "cu_seqlens_q": call.query_offsets,
        "cu_seqlens_k": call.key_offsets,
        "max_seqlen_q": call.most_queries,
        "max_seqlen_k": call.most_keys,
    }


def _new_gradients(heads: Heads) -> Heads:
    return Heads(*(x.new_empty(x.shape) for x in heads))
