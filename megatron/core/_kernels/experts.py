"""The routed experts of an MoE layer, as one autograd function over interchangeable back ends."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._kernels._autograd import autocast_input, for_autograd, gradient_buffer, no_autocast
from megatron.core._kernels._experts_types import ExpertGradients, ExpertWeights, Layer
from megatron.core._kernels.activation import Activation
from megatron.core._kernels.backends import check_experts, choose_backend, load_backend

__all__ = ["ExpertWeights", "routed_experts"]


def routed_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    weights: ExpertWeights,
    activation: Activation,
    backend: str = "auto",
    assignments: int | None = None,
) -> Tensor:
    """The sum over slots of probs x expert(token): [T, h] from tokens [T, h], ids and probs [T, k].

    An id outside 0..E-1 adds nothing, and its prob gets a zero gradient. `assignments` is the exact number
    of the other pairs, if the caller knows it; it spares a GPU buffers of T x k rows. The gradient of a
    weight that has a `main_grad` is added there instead of being handed to autograd.
    """
    _check_shapes(tokens, expert_ids, probs, weights, activation)
    tokens = autocast_input(tokens)
    probs = probs.to(torch.promote_types(tokens.dtype, torch.float32))
    kind = tokens.device, tokens.dtype, activation, weights.w2.shape[1], weights.w2.shape[2]
    name = choose_backend(backend, *kind)
    check_experts(name, *kind, weights.b1 is not None)
    settings = load_backend(name), activation, assignments, torch.is_grad_enabled()
    return _RoutedExperts.apply(
        settings, expert_ids.long(), tokens.contiguous(), probs.contiguous(), *weights
    )


def _check_shapes(
    tokens: Tensor, expert_ids: Tensor, probs: Tensor, weights: ExpertWeights, activation: Activation
) -> None:
    """Native back ends take these sizes on trust."""
    experts, hidden, ffn = weights.w2.shape
    width = 2 * ffn if activation.gated else ffn
    slots = len(tokens), expert_ids.shape[-1]
    for name, tensor, shape in (
        ("tokens", tokens, (len(tokens), hidden)),
        ("expert_ids", expert_ids, slots),
        ("probs", probs, slots),
        ("w1", weights.w1, (experts, width, hidden)),
        ("w2", weights.w2, (experts, hidden, ffn)),
        ("b1", weights.b1, (experts, width)),
        ("b2", weights.b2, (experts, hidden)),
    ):
        if tensor is not None and (tensor.shape != shape or tensor.device != tokens.device):
            raise ValueError(
                f"{name} is {tuple(tensor.shape)} on {tensor.device}; expected {shape} on {tokens.device}"
            )


def _layer(tokens: Tensor, probs: Tensor, weights: Sequence[Any], activation: Activation) -> Layer:
    cast = (w if w is None else w.to(tokens.dtype).contiguous() for w in weights)
    return Layer(tokens, probs, ExpertWeights._make(cast), activation)


class _RoutedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: tuple, expert_ids: Tensor, tokens: Tensor, probs: Tensor, *weights: Tensor | None
    ) -> Tensor:
        ctx.backend, ctx.activation, assignments, grad_enabled = settings
        ctx.weights = weights  # Saved tensors can come back as copies that lack `main_grad`.
        if expert_ids.numel() == 0:
            output, saved = torch.zeros_like(tokens), ()
        else:
            layer = _layer(tokens, probs, weights, ctx.activation)
            for_backward = grad_enabled and any(ctx.needs_input_grad)
            with no_autocast(tokens):
                output, saved = ctx.backend.forward(layer, expert_ids.contiguous(), assignments, for_backward)
        ctx.save_for_backward(tokens, probs, *weights, *saved)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, probs, w1, w2, b1, b2, *saved = ctx.saved_tensors
        wanted = zip(ctx.weights, ctx.needs_input_grad[4:], strict=True)
        into = ExpertGradients._make(gradient_buffer(w) if needed else None for w, needed in wanted)
        if saved:
            layer = _layer(tokens, probs, (w1, w2, b1, b2), ctx.activation)
            with no_autocast(tokens):
                d_tokens, d_probs = ctx.backend.backward(layer, saved, grad.contiguous(), into)
        else:
            d_tokens, d_probs = torch.zeros_like(tokens), torch.zeros_like(probs)
        return None, None, d_tokens, d_probs, *map(for_autograd, ctx.weights, into)
