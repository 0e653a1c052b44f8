"""Softmax attention with grouped keys and values, from a description of what each query sees."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._kernels import _attention_cpp, _attention_sinks
from megatron.core._kernels._adapters.flash_attention import FlashAttention2, FlashAttention3
from megatron.core._kernels._attention_flash import LARGEST_HEAD, CudnnAttention, TorchFlash
from megatron.core._kernels._attention_torch import BlockAttention, sdpa, suits_sdpa
from megatron.core._kernels._attention_types import Attended, Heads, Kernel, Settings, no_random_state
from megatron.core._kernels._autograd import autocast_input
from megatron.core._kernels._operator import no_result, operator
from megatron.core._step import microbatches

KERNELS: dict[str, Kernel] = {
    "flash_attn_3": FlashAttention3(),
    "cudnn": CudnnAttention(),
    "flash_attn_2": FlashAttention2(),
    "flash": TorchFlash(),
    "cpp": _attention_cpp.CppAttention(),
    "torch": BlockAttention(),
}
_FOR_PARTS: dict[str, Kernel] = KERNELS | {
    "cpp": _attention_cpp.CppAttention(least_queries=512),
    "torch": BlockAttention(has_all_keys=False),
}
"""For the many small calls of a ring, each with only part of the keys."""
GPU_KERNELS = "flash_attn_3", "cudnn", "flash_attn_2", "flash"
"""Best first. They take 16-bit heads, and no caller's mask."""
_SHARPENING_IN_TORCH, _SHARPENING_ON_A_GPU = 2.0**50, 2.0**10
"""The flash kernels fuse the scaling with the subtraction of the peak, which overflows if both are huge."""


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    settings: Settings,
    kernel: str,
    sinks: Tensor | None = None,
    largest: Tensor | None = None,
) -> Tensor:
    """Let each query attend to the keys that `settings` show it.

    `query` is [queries, b, heads, d]; `key` is [keys, b, groups, d], and `value` too but of any width.
    The result is [queries, b, heads, that width]. What `kernel` cannot take goes to the next that can.
    `sinks` [heads] are logits that join each softmax. `largest` [heads] is raised, in place, to each head's
    largest scaled score.
    """
    heads = checked_heads(query, key, value, settings)
    kernel = _suitable(kernel, heads, settings)
    if kernel == "torch" and sinks is None and suits_sdpa(heads, settings):
        output, statistics = sdpa(heads, settings), None
    else:
        output, statistics = _attend(kernel, heads, settings, sinks)
    if largest is not None and query.numel():
        _note_largest(largest, kernel, [x.detach() for x in heads], statistics, *settings.flatten())
    return output


def attention_and_log_sum_exp(
    query: Tensor, key: Tensor, value: Tensor, settings: Settings, kernel: str, sinks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Compute `attention`, and without a gradient each row's log-sum-exp of its keys: [b, heads, queries]."""
    heads = checked_heads(query, key, value, settings)
    kernel = _suitable(kernel, heads, settings)
    output, statistics = _attend(kernel, heads, settings, sinks)
    return output, _log_sum_exp(kernel, statistics, settings.scale)


def attend_to_part(heads: Heads, settings: Settings, kernel: str, largest: Tensor | None = None) -> Attended:
    """Attend to some of the queries' keys, outside of autograd. The statistics are the log-sum-exp."""
    kernel = _suitable(kernel, heads, settings)
    attended = _FOR_PARTS[kernel].forward(heads, settings)
    if largest is not None:
        _note_largest(largest, kernel, list(heads), attended.statistics, *settings.flatten())
    return attended._replace(statistics=_log_sum_exp(kernel, attended.statistics, settings.scale))


def differentiate_part(heads: Heads, settings: Settings, kernel: str, whole: Attended, grad: Tensor) -> Heads:
    """Return what some of the keys add to the gradients. `whole` has the output and log-sum-exp of all."""
    kernel = _suitable(kernel, heads, settings)
    if kernel == "cpp":
        whole = whole._replace(statistics=_attention_cpp.statistics_of(whole.statistics, settings.scale))
    return _FOR_PARTS[kernel].backward(heads, settings, whole, grad)


def _log_sum_exp(kernel: str, statistics: Tensor, scale: float) -> Tensor:
    return _attention_cpp.log_sum_exp(statistics, scale) if kernel == "cpp" else statistics


@operator(no_result, mutates=("largest",))
def _note_largest(
    largest: Tensor,
    kernel: str,
    heads: list[Tensor],
    statistics: Tensor | None,
    tensors: list[Tensor | None],
    integers: list[int],
    reals: list[float],
) -> None:
    """Raise `largest` to each head's largest scaled score.

    The C++ has kept each row's peak. Any other kernel runs once more, with the scores times a large T. Their
    log-sum-exp over T is then the peak, plus at most log(keys) / T.
    """
    if microbatches.repeats_a_recorded_pass():
        return
    settings = Settings.unflatten(tensors, integers, reals)
    if kernel == "cpp" and statistics is not None:
        peaks = statistics[0] * settings.scale
    else:
        sharpening = _SHARPENING_IN_TORCH if kernel == "torch" else _SHARPENING_ON_A_GPU
        sharp = dataclasses.replace(settings, scale=settings.scale * sharpening, dropout=None)
        query, key, value = heads
        peaks = attention_and_log_sum_exp(query, key, value, sharp, kernel)[1] / sharpening
    largest.clamp_(min=peaks.amax((0, 2)).to(largest.dtype))


def checked_heads(query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> Heads:
    """Check the shapes, which the kernels take on trust, and cast the heads as autocast asks."""
    queries, rows, heads, size = query.shape
    keys, _, groups, _ = key.shape
    if key.shape != (keys, rows, groups, size) or value.shape[:3] != key.shape[:3] or heads % groups:
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise ValueError(f"Queries, keys and values of shapes {shapes} do not belong together.")
    hidden, spans = settings.visibility.hidden, settings.visibility.spans
    if hidden is not None and (hidden.shape[2:] != (queries, keys) or len(hidden) not in (1, rows)):
        raise ValueError(
            f"A mask of shape {list(hidden.shape)} is not for {rows} x {queries} x {keys} scores."
        )
    if spans is not None and spans.rows not in (1, rows):
        raise ValueError(f"The documents are those of {spans.rows} rows, but there are {rows}.")
    return Heads(autocast_input(query), autocast_input(key), autocast_input(value))


def _suitable(kernel: str, heads: Heads, settings: Settings) -> str:
    """Return `kernel` if it can take this call, or else the next that can."""
    if kernel == "cpp":
        return "cpp" if _attention_cpp.suits_cpp(heads, settings) else "torch"
    widest = max(heads.key.shape[3], heads.value.shape[3])
    if settings.visibility.hidden is not None or heads.query.numel() == 0 or widest > LARGEST_HEAD:
        return "torch"
    if kernel == "flash_attn_3" and settings.dropout is not None:
        return "flash"
    if kernel != "cudnn":
        return kernel
    if settings.deterministic or torch.are_deterministic_algorithms_enabled():
        return "flash"
    # Generation and evaluation change lengths freely, and have no backward to speed up.
    is_training = torch.is_grad_enabled() and heads.query.requires_grad
    is_square = len(heads.query) == len(heads.key) > 1
    is_plain = settings.visibility.is_plain and settings.dropout is None
    return "cudnn" if is_training and is_square and is_plain else "flash"


def _attend(kernel: str, heads: Heads, settings: Settings, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    spans = settings.visibility.spans
    if kernel not in GPU_KERNELS or spans is None or spans.rows == 1:
        return _Attention.apply(heads.query, heads.key, heads.value, sinks, settings, kernel)
    # Rows with documents of their own must lie end to end. This is the only case that copies the heads.
    one_row = dataclasses.replace(settings.visibility, spans=dataclasses.replace(spans, rows=1))
    query, key, value = (x.transpose(0, 1).flatten(0, 1)[:, None] for x in heads)
    settings = dataclasses.replace(settings, visibility=one_row)
    output, log_sums = _Attention.apply(query, key, value, sinks, settings, kernel)
    by_row = spans.rows, len(heads.query)
    output = output.squeeze(1).unflatten(0, by_row)
    log_sums = log_sums[0].unflatten(1, by_row)
    return output.transpose(0, 1), log_sums.transpose(0, 1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        settings: Settings,
        kernel: str,
    ) -> tuple[Tensor, Tensor]:
        tensors, integers, reals = settings.flatten()
        output, statistics, random_state = _attention(kernel, [query, key, value], tensors, integers, reals)
        if sinks is not None:
            _attention_sinks.shrink_(output, _log_sum_exp(kernel, statistics, settings.scale), sinks)
        ctx.save_for_backward(query, key, value, sinks, output, statistics, random_state, *tensors)
        ctx.kernel, ctx.scale, ctx.integers, ctx.reals = kernel, settings.scale, integers, reals
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return output, statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None, None, None
        query, key, value, sinks, output, statistics, random_state, *tensors = ctx.saved_tensors
        d_sinks = None
        if sinks is not None:
            log_sums = _log_sum_exp(ctx.kernel, statistics, ctx.scale)
            if ctx.needs_input_grad[3]:
                d_sinks = _attention_sinks.gradient(output, grad, log_sums, sinks)
            if ctx.kernel == "cpp":
                peaks, shares = statistics
                statistics = torch.stack([peaks, shares * _attention_sinks.share_of_keys(log_sums, sinks)])
            else:
                statistics = _attention_sinks.log_sum_exp(log_sums, sinks)
        heads = [query, key, value]
        attended = [output, statistics, random_state]
        d_query, d_key, d_value = _attention_backward(
            ctx.kernel, heads, attended, grad, tensors, ctx.integers, ctx.reals
        )
        return d_query, d_key, d_value, d_sinks, None, None


def _fake_attention(kernel: str, heads: list[Tensor], *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    query, _key, value = heads
    queries, rows, count, _size = query.shape
    shape = (2, rows, count, queries) if kernel == "cpp" else (rows, count, queries)
    statistics = query.new_empty(shape, dtype=torch.promote_types(query.dtype, torch.float32))
    return query.new_empty(queries, rows, count, value.shape[3]), statistics, no_random_state(query)


@operator(_fake_attention)
def _attention(
    kernel: str, heads: list[Tensor], tensors: list[Tensor | None], integers: list[int], reals: list[float]
) -> tuple[Tensor, Tensor, Tensor]:
    return KERNELS[kernel].forward(Heads(*heads), Settings.unflatten(tensors, integers, reals))


def _fake_attention_backward(kernel: str, heads: list[Tensor], *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in heads)


@operator(_fake_attention_backward)
def _attention_backward(
    kernel: str,
    heads: list[Tensor],
    attended: list[Tensor],
    grad: Tensor,
    tensors: list[Tensor | None],
    integers: list[int],
    reals: list[float],
) -> tuple[Tensor, Tensor, Tensor]:
    settings = Settings.unflatten(tensors, integers, reals)
    return KERNELS[kernel].backward(Heads(*heads), settings, Attended(*attended), grad)
