"""The routed experts of an MoE layer, as one autograd function over interchangeable back ends."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._kernels._autograd import autocast_input, for_autograd, gradient_buffer, no_autocast
from megatron.core._kernels._experts_types import ExpertGradients, ExpertWeights, Layer
from megatron.core._kernels._operator import add_back, operator, stand_in
from megatron.core._kernels.activation import Activation, input_width
from megatron.core._kernels.backends import load_backend
from megatron.core._parallel import weight_pass

__all__ = ["ExpertWeights", "routed_experts"]


def routed_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    weights: ExpertWeights,
    activation: Activation,
    backend: str,
    assignments: int | None = None,
) -> Tensor:
    """Compute the sum over slots of probs x expert(token): [T, h] from tokens [T, h], ids and probs [T, k].

    An id outside 0..E-1 adds nothing, and its prob gets a zero gradient. `assignments` is the exact number
    of the other pairs, if the caller knows it; it spares a GPU buffers of T x k rows. The gradient of a
    weight that has a `main_grad` is added there instead of being handed to autograd.
    """
    layer = checked_layer(tokens, expert_ids, probs, weights, activation)
    call = _Call(backend, activation, assignments, torch.is_grad_enabled())
    return _RoutedExperts.apply(call, expert_ids.long(), layer.tokens, layer.probs, *weights)


def checked_layer(
    tokens: Tensor, expert_ids: Tensor, probs: Tensor, weights: ExpertWeights, activation: Activation
) -> Layer:
    """Check the shapes, and cast the tokens and probs as the kernels take them. The weights are not cast."""
    _check_shapes(tokens, expert_ids, probs, weights, activation)
    tokens = autocast_input(tokens)
    probs = probs.to(torch.promote_types(tokens.dtype, torch.float32))
    return Layer(tokens.contiguous(), probs.contiguous(), weights, activation)


class _Call(NamedTuple):
    backend: str
    activation: Activation
    assignments: int | None
    is_grad_enabled: bool


def _check_shapes(
    tokens: Tensor, expert_ids: Tensor, probs: Tensor, weights: ExpertWeights, activation: Activation
) -> None:
    """Check the sizes that native back ends take on trust."""
    experts, hidden, ffn = weights.w2.shape
    width = input_width(ffn, activation.gated)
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
    cast: list[Any] = [w if w is None else w.to(tokens.dtype).contiguous() for w in weights]
    return Layer(tokens, probs, ExpertWeights(*cast), activation)


class _RoutedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, expert_ids: Tensor, tokens: Tensor, probs: Tensor, *weights: Tensor | None
    ) -> Tensor:
        ctx.call = call
        ctx.weights = weights  # Saved tensors can come back as copies that lack `main_grad`.
        if expert_ids.numel() == 0:
            output, saved = torch.zeros_like(tokens), list[Tensor]()
        else:
            layer = _layer(tokens, probs, weights, call.activation)
            for_backward = call.is_grad_enabled and any(ctx.needs_input_grad)
            with no_autocast(tokens):
                output, saved = _forward(call, layer, expert_ids.contiguous(), for_backward)
        ctx.save_for_backward(tokens, probs, *weights, *saved)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, probs, w1, w2, b1, b2, *saved = ctx.saved_tensors
        wanted = zip(ctx.weights, ctx.needs_input_grad[4:], strict=True)
        buffers = [
            gradient_buffer(w, adds_later=True) if w is not None and needed else None for w, needed in wanted
        ]
        into = ExpertGradients(*buffers)
        if saved:
            layer = _layer(tokens, probs, (w1, w2, b1, b2), ctx.call.activation)
            with no_autocast(tokens):
                d_tokens, d_probs = _backward(ctx.call, layer, saved, grad.contiguous(), into)
        else:
            d_tokens, d_probs = torch.zeros_like(tokens), torch.zeros_like(probs)
        d_weights = [for_autograd(weight, total) for weight, total in zip(ctx.weights, into, strict=True)]
        return None, None, d_tokens, d_probs, *d_weights


def _is_traced(call: _Call) -> bool:
    """Say whether the call goes through the operators. They cannot take a user's own activation."""
    return torch.compiler.is_compiling() and call.activation.name is not None


def _forward(
    call: _Call, layer: Layer, expert_ids: Tensor, for_backward: bool
) -> tuple[Tensor, list[Tensor]]:
    if _is_traced(call):
        most = expert_ids.numel() if call.assignments is None else call.assignments
        tensors, activation = _flattened(layer), call.activation.flattened()
        output, *saved = _experts(call.backend, tensors, expert_ids, most, for_backward, *activation)
        return output, saved
    output, kept = load_backend(call.backend).forward(layer, expert_ids, call.assignments, for_backward)
    return output, list(kept)


def _backward(
    call: _Call, layer: Layer, saved: list[Tensor], grad: Tensor, into: ExpertGradients
) -> tuple[Tensor, Tensor]:
    if _is_traced(call):
        tensors, activation = _flattened(layer), call.activation.flattened()
        d_w2, d_b1, d_b2 = stand_in(into.w2), stand_in(into.b1), stand_in(into.b2)
        gradients = _experts_backward(
            call.backend, tensors, saved, grad, into.w1, d_w2, d_b1, d_b2, *activation
        )
        add_back(into.w2, d_w2)
        add_back(into.b1, d_b1)
        add_back(into.b2, d_b2)
        return gradients
    return load_backend(call.backend).backward(layer, saved, grad, into)


def _flattened(layer: Layer) -> list[Tensor | None]:
    return [layer.tokens, layer.probs, *layer.weights]


def _unflattened(tensors: Sequence[Any], *activation: Any) -> Layer:
    tokens, probs, *weights = tensors
    return _layer(tokens.contiguous(), probs.contiguous(), weights, Activation.named(*activation))


def _like_experts(
    backend: str, tensors: list[Any], _: Tensor, assignments: int, for_backward: bool, *activation: Any
) -> list[Tensor]:
    layer = _unflattened(tensors, *activation)
    return [
        torch.empty_like(layer.tokens),
        *load_backend(backend).saved_like(layer, assignments, for_backward),
    ]


@operator(_like_experts)
def _experts(
    backend: str,
    tensors: Sequence[Tensor | None],
    expert_ids: Tensor,
    assignments: int,
    for_backward: bool,
    function: str,
    gated: bool,
    offset: float,
    limit: float | None,
) -> list[Tensor]:
    layer = _unflattened(tensors, function, gated, offset, limit)
    output, saved = load_backend(backend).forward(layer, expert_ids.contiguous(), assignments, for_backward)
    return [output, *saved]


def _like_gradients(backend: str, tensors: list[Any], *_: Any) -> tuple[Tensor, ...]:
    tokens, probs = tensors[:2]
    return tokens.new_empty(tokens.shape), probs.new_empty(probs.shape)


@operator(_like_gradients, mutates=("d_w1", "d_w2", "d_b1", "d_b2"))
def _experts_backward(
    backend: str,
    tensors: Sequence[Tensor | None],
    saved: list[Tensor],
    grad: Tensor,
    d_w1: Tensor | None,
    d_w2: Tensor | None,
    d_b1: Tensor | None,
    d_b2: Tensor | None,
    function: str,
    gated: bool,
    offset: float,
    limit: float | None,
) -> tuple[Tensor, Tensor]:
    layer = _unflattened(tensors, function, gated, offset, limit)
    into = ExpertGradients(d_w1, d_w2, d_b1, d_b2)
    with weight_pass.at_once():  # Compiled code reuses the operands' memory as soon as this returns.
        return load_backend(backend).backward(layer, saved, grad.contiguous(), into)
