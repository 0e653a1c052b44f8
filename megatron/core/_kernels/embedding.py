"""Looking up rows of a table."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._kernels._autograd import gradient_buffer


def embedding(ids: Tensor, table: Tensor) -> Tensor:
    """On a CPU, rows are added straight into `main_grad`. A GPU would do that with atomics, in any order."""
    if table.is_cpu and hasattr(table, "main_grad") and table.main_grad.itemsize >= 4:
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
        (ids,), total = ctx.saved_tensors, gradient_buffer(ctx.table)
        total.index_add_(0, ids.flatten(), grad.reshape(-1, total.shape[1]).to(total.dtype))
        return None, None
