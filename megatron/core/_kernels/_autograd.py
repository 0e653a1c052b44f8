"""Conventions shared by the hand-written autograd functions: autocast and `main_grad`."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from megatron.core._parallel import weight_pass


def _autocasting(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def autocast_input(x: Tensor) -> Tensor:
    """Return `x` in the dtype that a matrix product would use here."""
    if _autocasting(x) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def no_autocast(x: Tensor) -> AbstractContextManager:
    return torch.autocast(x.device.type, enabled=False) if _autocasting(x) else nullcontext()


def gradient_buffer(weight: Tensor, adds_later: bool = False) -> Tensor:
    """Return where to add the gradient of `weight`: its `main_grad` if it has one, else fresh zeros.

    Postponed additions to it are made first, unless the caller's own go to `weight_pass.add_later` too.
    """
    main_grad = getattr(weight, "main_grad", None)
    if main_grad is None:
        return weight.new_zeros(weight.shape)
    if main_grad.shape != weight.shape or main_grad.device != weight.device:
        raise ValueError(f"main_grad must match its weight: {tuple(weight.shape)} on {weight.device}")
    if not adds_later:
        weight_pass.settle(main_grad)
    return main_grad


def for_autograd(weight: Tensor | None, buffer: Tensor | None) -> Tensor | None:
    """Return what backward returns for a weight once its `gradient_buffer` is filled."""
    if buffer is None or getattr(weight, "main_grad", None) is not None:
        return None
    weight_pass.settle(buffer)
    return buffer
