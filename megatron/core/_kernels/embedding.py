"""Looking up rows of a table."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._kernels._autograd import gradient_buffer


def embedding(ids: Tensor, table: Tensor) -> Tensor:
    """Look up rows. Their gradient goes straight into a `main_grad` of 32 bits or more, in a fixed order."""
    if hasattr(table, "main_grad") and table.main_grad.itemsize >= 4:
        return _Embedding.apply(ids, table)
    return F.embedding(ids, table)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table = table
        return F.embedding(ids, table).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        (ids,) = ctx.saved_tensors
        total = gradient_buffer(ctx.table)
        rows = grad.reshape(-1, total.shape[1]).to(total.dtype)
        if total.is_cpu:
            total.index_add_(0, ids.flatten(), rows)
        else:  # There this one sorts the ids, and the other would use atomics.
            total.index_put_((ids.flatten(),), rows, accumulate=True)
        return None, None
