"""The routed experts of an MoE layer, as one autograd function over interchangeable back ends."""

from collections.abc import Sequence
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._errors import UserError
from megatron.core._kernels._autograd import autocast_input, for_autograd, gradient_buffer, no_autocast
from megatron.core._kernels._experts_types import Backend, ExpertGradients, ExpertWeights, Layer
from megatron.core._kernels.activation import Activation

__all__ = ["BACKENDS", "ExpertWeights", "choose_backend", "load_backend", "routed_experts", "unsuitable"]

# A back end is a class that runs the layer, then the class of its `Gemms` if it takes any. They are imported
# on first use, from this package. `TorchExperts` has torch's operations between the products, `TritonExperts`
# our kernels. A module that needs a missing package calls `require`, whose error becomes the reason.
_TORCH, _TRITON = "_experts_torch:TorchExperts", "_triton.experts:TritonExperts"
_BACKENDS: dict[str, tuple[str, ...]] = {
    "cpp": ("_cpp:CppExperts",),
    "torch": (_TORCH, "_experts_torch:LoopGemms"),
    "grouped_mm": (_TORCH, "_experts_torch:GroupedMmGemms"),
}
BACKENDS = ("auto", *_BACKENDS)


@cache
def load_backend(name: str) -> Backend:
    runner, *gemms = (resolve_name(f"{__package__}.{path}") for path in _BACKENDS[name])
    return runner(*(kind() for kind in gemms))


def unsuitable(
    name: str, device: torch.device, dtype: torch.dtype, activation: Activation, hidden: int, ffn: int
) -> str | None:
    """Why the back end cannot run such a layer here, or None if it can."""
    try:
        return load_backend(name).unsuitable(device, dtype, activation, hidden, ffn)
    except UserError as error:
        return str(error)


def choose_backend(
    requested: str, device: torch.device, dtype: torch.dtype, activation: Activation, hidden: int, ffn: int
) -> str:
    """The back end that will run. `ffn` is the width after the activation, on this rank."""
    if requested not in BACKENDS:
        raise UserError(f"--moe-kernel {requested} is unknown; choose from {', '.join(BACKENDS)}.")
    tuned = "cpp" if device.type == "cpu" else "grouped_mm"
    name = tuned if requested == "auto" else requested
    reason = unsuitable(name, device, dtype, activation, hidden, ffn)
    if reason is None:
        return name
    if requested == "auto":
        return "torch"
    raise UserError(
        f"--moe-kernel {requested} cannot be used: {reason}. --moe-kernel auto picks one that can."
    )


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
    name = choose_backend(backend, tokens.device, tokens.dtype, activation, *weights.w2.shape[1:])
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
