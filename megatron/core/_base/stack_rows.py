"""Parameters that are the rows of a stack, and share its memory.

Callers see the rows, one for each expert. Kernels, buckets, the optimizer and checkpoints see the stack.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd import Function

from megatron.core._base import valueless

_ROWS = "_rows"


def rows_of(stack: Tensor) -> list[Tensor]:
    """List the rows. An ordinary parameter has none."""
    return vars(stack).get(_ROWS, [])


def as_shown(parameter: Tensor) -> list[Tensor]:
    """List what `named_parameters` gives for it: its rows, or else itself."""
    return rows_of(parameter) or [parameter]


def make_rows(stack: Tensor) -> list[nn.Parameter]:
    with valueless.unguarded():
        rows = [nn.Parameter(values, stack.requires_grad) for values in stack.detach()]
    vars(stack)[_ROWS] = rows
    follow(stack)
    return rows


def adopt(stack: Tensor, rows: Sequence[Tensor]) -> None:
    """Make `rows` those of the stack. They take its values."""
    vars(stack)[_ROWS] = list(rows)
    follow(stack)


def follow(stack: Tensor) -> None:
    """Point the rows at the stack's memory. Whoever gives a stack other memory, or takes it, calls this."""
    rows = rows_of(stack)
    if not rows:
        return
    if valueless.has_values(stack):
        for row, values in zip(rows, stack.detach(), strict=True):
            if valueless.has_values(row):
                row.data = values
            else:
                valueless.give_values(row, values)
    elif valueless.has_values(rows[0]):
        for row in rows:
            valueless.take_values(row, partial(_follow_on_use, stack))


def _follow_on_use(stack: Tensor, _: Tensor) -> None:
    valueless.require_values(stack)
    follow(stack)


def are_its_rows(stack: Tensor, candidates: Sequence[Tensor]) -> bool:
    return all(row is candidate for row, candidate in zip(rows_of(stack), candidates, strict=True))


def are_in_place(stack: Tensor, candidates: Sequence[Tensor]) -> bool:
    """Say whether these are the stack's rows, and nobody has given one of them other memory."""
    if not are_its_rows(stack, candidates):
        return False
    if not valueless.has_values(candidates[0]):
        return True
    if stack.is_meta:
        return all(row.is_meta and row.dtype == stack.dtype for row in candidates)
    start, step = stack.data_ptr(), stack.stride(0) * stack.itemsize
    return all(row.data_ptr() == start + index * step for index, row in enumerate(candidates))


def through_rows(stack: Tensor) -> Tensor:
    """Return the stack's values, without a copy, as a tensor whose gradient goes to the rows."""
    values = stack.detach()
    return _ThroughRows.apply(values, *rows_of(stack))


class _ThroughRows(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, *rows: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.rows = len(rows)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (1 + ctx.rows)
        return None, *grad.unbind()
