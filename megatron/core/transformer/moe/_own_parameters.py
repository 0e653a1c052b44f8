"""What makes the plain torch parameters of a user's router or experts behave like ours in every layout."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from megatron.core._base.sharding import Sharding


def sum_gradients_over_tp(part: nn.Module) -> None:
    """Mark each whole parameter's gradient as a partial sum, since every TP rank routes other tokens."""
    for module in part.modules():
        for name, parameter in module.named_parameters(recurse=False):
            shardings = vars(module).setdefault("_shardings", {})
            sharding = shardings.get(name) or Sharding(tuple(parameter.shape))
            if not sharding.splits:
                shardings[name] = dataclasses.replace(sharding, partial_over=("tp",))
                vars(parameter)["sequence_parallel"] = True  # What other trainers read.


@contextmanager
def parameters_as(router: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Show the router's parameters as differentiable copies in `dtype`, so that they can multiply logits."""
    replaced = [
        (module, name, parameter)
        for module in router.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.is_floating_point() and parameter.dtype != dtype
    ]
    for module, name, parameter in replaced:
        module._parameters[name] = parameter.to(dtype)  # type: ignore[assignment]
    try:
        yield
    finally:
        for module, name, parameter in replaced:
            module._parameters[name] = parameter
