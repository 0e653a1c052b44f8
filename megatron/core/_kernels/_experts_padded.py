"""The experts' algorithm around products that are layers of a library, with a backward pass of their own.

Such layers take each expert's row count on the host, and only as a multiple of some size. The padding is part
of the plan, so the one gather writes it and nothing is copied for it. A padding row repeats its expert's last
row with a routing weight of zero: it adds nothing to any sum, and does not raise a largest magnitude.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._kernels._autograd import no_autocast
from megatron.core._kernels._experts_torch import Plan, TorchExperts
from megatron.core._kernels._experts_types import Assignments, Layer
from megatron.core._kernels.activation import Activation
from megatron.core._kernels.backends import load_backend

Product = Callable[[Tensor, Tensor, list[int]], Tensor]
"""rows weights[e]': [R, out] from [R, in], [E, out, in] and the rows of each expert, which sum to R."""


class Products(NamedTuple):
    up: Product
    down: Product
    multiple: int
    """Of each expert's rows."""


def padded_experts(
    layer: Layer, expert_ids: Tensor, assignments: Assignments, backend: str, products: Products
) -> Tensor:
    """Compute `routed_experts` for at least one token. `backend` supplies all but the products."""
    steps = load_backend(backend)
    assert isinstance(steps, TorchExperts)
    tokens, probs, (w1, w2, b1, b2), activation = layer
    if isinstance(assignments, list):
        plan = steps.plan(expert_ids, len(w1), sum(assignments))
        loads = np.array(assignments)
    else:
        plan = steps.plan(expert_ids, len(w1), assignments)
        loads = np.diff(plan.ends.tolist(), prepend=0)  # The host waits for the device here.
    plan, counts = _padded(plan, loads, products.multiple)
    rows, scale = _Gather.apply(steps, plan, tokens, probs)
    pre = products.up(rows, w1, counts)
    del rows
    if b1 is not None:
        pre = _with_bias(pre, b1, None, plan, products.multiple)
    rows = products.down(_Activate.apply(steps, activation, plan.ends, pre, scale), w2, counts)
    if b2 is not None:
        rows = _with_bias(rows, b2, scale, plan, products.multiple)
    return _Combine.apply(steps, plan, rows)


def _with_bias(rows: Tensor, bias: Tensor, scale: Tensor | None, plan: Plan, multiple: int) -> Tensor:
    """Compute rows + scale bias[expert]. Each block of `multiple` rows has one expert, and so one bias."""
    blocks = rows.unflatten(0, (-1, multiple))
    wide = bias.to(torch.promote_types(bias.dtype, torch.float32))  # The blocks' gradients are summed in it.
    of_block = wide[plan.experts()[::multiple], None].to(rows.dtype)
    if scale is None:
        return (blocks + of_block).flatten(0, 1)
    return blocks.addcmul(of_block, scale.to(rows.dtype).unflatten(0, (-1, multiple))).flatten(0, 1)


def _padded(plan: Plan, loads: np.ndarray, multiple: int) -> tuple[Plan, list[int]]:
    """Return the plan with padding, and each expert's rows in it.

    The spare row, to which the invalid pairs point, becomes the last expert's last row of padding.
    """
    needed = np.append(loads[:-1], loads[-1] + 1)
    counts = needed + -needed % multiple
    ends = counts.cumsum()
    within = np.arange(ends[-1]) - np.repeat(ends - counts, counts)
    own_load, own_start = np.repeat(loads, counts), np.repeat(loads.cumsum() - loads, counts)
    old_of_new = (own_start + np.minimum(within, own_load - 1)).clip(min=0)
    new_of_old = np.full(len(plan.pair), ends[-1] - 1)
    new_of_old[: loads.sum()] = np.flatnonzero(within < own_load)
    old, new, new_ends = _uploaded([old_of_new, new_of_old, ends], plan.ends.device)
    return Plan(plan.pair[old], new[plan.row], new_ends), counts.tolist()


def _uploaded(arrays: Sequence[np.ndarray], device: torch.device) -> Sequence[Tensor]:
    """Upload int32 arrays in one copy that the host does not wait for, each aligned to 16 bytes."""
    parts = [np.pad(array, (0, -len(array) % 4)) for array in arrays]
    joined = torch.from_numpy(np.concatenate(parts, dtype=np.int32))
    if device.type == "cuda":
        joined = joined.pin_memory()
    on_device = joined.to(device, non_blocking=True).split([len(part) for part in parts])
    return [part[: len(array)] for part, array in zip(on_device, arrays, strict=True)]


class _Gather(torch.autograd.Function):
    """Gives each row its token [R, h] and routing weight [R, 1]."""

    @staticmethod
    def forward(
        ctx: Any, steps: TorchExperts, plan: Plan, tokens: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.steps = steps
        ctx.save_for_backward(*plan)
        scale = probs.new_zeros(len(plan.pair)).index_put_((plan.row,), probs)
        scale[-1].zero_()
        return steps.gather(tokens, plan), scale[:, None]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_rows: Tensor, d_scale: Tensor) -> tuple[Tensor | None, ...]:
        plan = Plan(*ctx.saved_tensors)
        d_scale[-1].zero_()
        return None, None, ctx.steps.combine(d_rows.contiguous(), plan), d_scale.flatten()[plan.row]


class _Activate(torch.autograd.Function):
    """Computes s A from H and s."""

    @staticmethod
    def forward(
        ctx: Any, steps: TorchExperts, activation: Activation, ends: Tensor, pre: Tensor, scale: Tensor
    ) -> Tensor:
        ctx.steps, ctx.activation = steps, activation
        ctx.save_for_backward(ends, pre, scale)
        with no_autocast(pre):
            return steps.act(pre, scale, activation, ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, z: Tensor) -> tuple[Tensor | None, ...]:
        ends, pre, scale = ctx.saved_tensors
        with no_autocast(pre):
            _, d_pre, d_scale = ctx.steps.dact(pre, scale, z.contiguous(), ctx.activation, ends)
        return None, None, None, d_pre, d_scale


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: TorchExperts, plan: Plan, rows: Tensor) -> Tensor:
        ctx.steps = steps
        ctx.save_for_backward(*plan)
        return steps.combine(rows, plan)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, ctx.steps.gather(grad.contiguous(), Plan(*ctx.saved_tensors))
