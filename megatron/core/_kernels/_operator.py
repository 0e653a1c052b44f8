"""Kernels as torch's custom operators, so that `torch.compile` keeps a layer in one graph."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def operator(
    fake: Callable[..., Any], mutates: Sequence[str] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a function as the operator `megatron::<its name>`.

    `fake` takes the same arguments and returns empty tensors of the results' shapes and strides. `mutates`
    names the arguments that are written to; all but one must come from `stand_in`.
    No result may share memory with an argument or another result.
    Outside of tracing a call goes straight to the function, which spares it the dispatcher's time.
    """

    def register(function: Callable[P, R]) -> Callable[P, R]:
        name = f"megatron::{function.__name__.strip('_')}"
        registered = torch.library.custom_op(name, function, mutates_args=mutates)
        registered.register_fake(fake)

        @wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            if torch.compiler.is_compiling():
                return registered(*arguments, **keywords)
            return function(*arguments, **keywords)

        return call

    return register


def no_result(*_: Any) -> None:
    """Serve as the `fake` of an operator that only writes to its arguments."""


def stand_in(total: Tensor | None) -> Tensor | None:
    """Return where an operator adds to `total`, beside its first such argument. Call `add_back` afterwards.

    Gradients are views of one buffer. Given two to write to, Inductor copies the buffer up to the second,
    and with torch 2.11 from the wrong place. So compiled code adds to fresh zeros.
    """
    return torch.zeros_like(total) if total is not None and torch.compiler.is_compiling() else total


def add_back(total: Tensor | None, its_stand_in: Tensor | None) -> None:
    if total is not None and its_stand_in is not None and torch.compiler.is_compiling():
        _add(total, its_stand_in)


@operator(no_result, mutates=("total",))
def _add(total: Tensor, addend: Tensor) -> None:
    total += addend


def constant(function: Callable[P, R]) -> Callable[P, R]:
    """Do what `torch.compiler.assume_constant_result` does, without a second to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
