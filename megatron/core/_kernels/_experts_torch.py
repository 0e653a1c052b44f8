"""The experts as one algorithm over a few primitives, each written in torch.

A back end replaces primitives, never the algorithm. Per expert, with s the routing weight of each row:

    H = X[token] W1' + b1           Z = dO[token] W2
    A = activation(H)               ds = <Z, A> + <dO[token], b2>
    Y = (s A) W2' + s b2            dH = activation'(H) s Z
    O = sum over slots of Y         dX = sum over slots of dH W1

Y is never needed again, because <dO, Y> is s ds.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.core._base import hardware
from megatron.core._kernels._experts_types import ExpertGradients, Gemms, Layer
from megatron.core._kernels.activation import Activation
from megatron.core._kernels.product import add_product
from megatron.core._parallel.weight_pass import add_later

_ALIGNMENT = 16  # Bytes; grouped_mm asks it of pointers and row strides.


class Plan(NamedTuple):
    """The (token, slot) pairs sorted by expert, one row each.

    Rows from `ends[-1]` on belong to no expert and may hold anything, NaN included. There is always at
    least one of them: the last row, to which the invalid pairs point.
    """

    pair: Tensor
    """[R]: token * k + slot of each row."""
    row: Tensor
    """[T, k]: the row of each pair."""
    ends: Tensor
    """[E] int32: one past each expert's last row."""

    def experts(self) -> Tensor:
        """Return the expert of each row, as [R]."""
        rows = torch.arange(len(self.pair), dtype=torch.int32, device=self.ends.device)
        return torch.searchsorted(self.ends, rows, right=True).clamp_(max=len(self.ends) - 1)


class TorchExperts:
    """Runs the algorithm around any grouped GEMMs, with torch's own operations between them."""

    index_dtype = torch.int64
    """Of a plan's pairs and rows."""

    def __init__(self, gemms: Gemms) -> None:
        self.gemms = gemms

    def unsuitable(
        self, device: torch.device, dtype: torch.dtype, activation: Activation, hidden: int, ffn: int
    ) -> str | None:
        return self.gemms.unsuitable(device, dtype, hidden, ffn)

    def forward(
        self, layer: Layer, expert_ids: Tensor, assignments: int | None, for_backward: bool
    ) -> tuple[Tensor, Sequence[Tensor]]:
        _, w2, _, b2 = layer.weights
        plan = self.plan(expert_ids, len(w2), assignments)
        scale = layer.probs.flatten()[plan.pair, None]
        pre, scaled = self.up(layer, scale, plan)
        rows = self.gemms.forward(scaled, w2, plan.ends)
        del scaled
        if b2 is not None:
            rows.addcmul_(b2[plan.experts()], scale)
        return self.combine(rows, plan), (pre, *plan)

    def saved_like(self, layer: Layer, assignments: int, for_backward: bool) -> list[Tensor]:
        experts, width, _ = layer.weights.w1.shape
        pre = layer.tokens.new_empty(assignments + 1, width)
        pair = pre.new_empty(assignments + 1, dtype=self.index_dtype)
        row = pre.new_empty(layer.probs.shape, dtype=self.index_dtype)
        ends = pre.new_empty(experts, dtype=torch.int32)
        return [pre, pair, row, ends]

    def backward(
        self, layer: Layer, saved: Sequence[Tensor], grad: Tensor, into: ExpertGradients
    ) -> tuple[Tensor, Tensor]:
        w1, _, _, b2 = layer.weights
        pre, plan = saved[0], Plan(*saved[1:])
        scale = layer.probs.flatten()[plan.pair, None]
        d_pre, d_scale = self.down_grad(layer, pre, scale, grad, into.w2, plan)
        if b2 is not None:
            d_rows = self.gather(grad, plan)
            d_scale += (d_rows * b2[plan.experts()]).sum(1, keepdim=True, dtype=d_scale.dtype)
            if into.b2 is not None:
                self._bias_grad(into.b2, d_rows, scale, plan)
            del d_rows
        if into.w1 is not None:
            add_later(self.up_weight_grad, into.w1, d_pre, layer.tokens, plan)
        if into.b1 is not None:
            self._bias_grad(into.b1, d_pre, torch.ones_like(scale), plan)
        d_scale[-1].zero_()
        d_tokens = self.combine(self.gemms.input_grad(d_pre, w1, plan.ends), plan)
        return d_tokens, d_scale.flatten()[plan.row]

    def up(self, layer: Layer, scale: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
        """Compute H and s A."""
        pre = self.gemms.forward(self.gather(layer.tokens, plan), layer.weights.w1, plan.ends)
        if layer.weights.b1 is not None:
            pre += layer.weights.b1[plan.experts()]
        return pre, self.act(pre, scale, layer.activation, plan.ends)

    def down_grad(
        self, layer: Layer, pre: Tensor, scale: Tensor, grad: Tensor, d_w2: Tensor | None, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        """Compute dH and <Z, A>, and add to `d_w2`."""
        d_rows = self.gather(grad, plan)
        z = self.gemms.input_grad(d_rows, layer.weights.w2, plan.ends)
        scaled, d_pre, d_scale = self.dact(pre, scale, z, layer.activation, plan.ends)
        if d_w2 is not None:
            add_later(self.gemms.weight_grad, d_w2, d_rows, scaled, plan.ends)
        return d_pre, d_scale

    def up_weight_grad(self, d_w1: Tensor, d_pre: Tensor, tokens: Tensor, plan: Plan) -> None:
        self.gemms.weight_grad(d_w1, d_pre, self.gather(tokens, plan), plan.ends)

    def _bias_grad(self, total: Tensor, rows: Tensor, scale: Tensor, plan: Plan) -> None:
        """Add the sum of scale * rows over expert e to total[e], by a GEMM: `index_add_` uses atomics."""
        columns = scale.to(rows.dtype).repeat(1, _ALIGNMENT // rows.itemsize)
        sums = total.new_zeros(*total.shape, columns.shape[1])
        self.gemms.weight_grad(sums, rows, columns, plan.ends)
        total += sums[..., 0]

    def plan(self, expert_ids: Tensor, experts: int, assignments: int | None) -> Plan:
        ids = expert_ids.flatten()
        valid = (ids >= 0) & (ids < experts)
        sorted_ids, pair = torch.where(valid, ids, experts).sort(stable=True)
        each = torch.arange(experts, device=ids.device)
        ends = torch.searchsorted(sorted_ids, each, right=True, out_int32=True)
        spare = len(ids) if assignments is None else assignments
        row = torch.empty_like(pair).scatter_(0, pair, torch.arange(len(ids), device=ids.device))
        return Plan(F.pad(pair[:spare], (0, 1)), torch.where(valid, row, spare).view_as(expert_ids), ends)

    def gather(self, tokens: Tensor, plan: Plan) -> Tensor:
        """Give each row its token: [T, h] to [R, h]."""
        return tokens.index_select(0, plan.pair // plan.row.shape[1])

    def act(self, pre: Tensor, scale: Tensor, activation: Activation, ends: Tensor) -> Tensor:
        """Compute s A."""
        return activation.value(pre).mul_(scale)

    def dact(
        self, pre: Tensor, scale: Tensor, z: Tensor, activation: Activation, ends: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute s A, dH and <Z, A>, overwriting `z`."""
        active = activation.value(pre)
        terms = z.to(scale.dtype) * active if z.dtype == torch.float16 else z * active  # fp16 would overflow.
        d_scale = terms.sum(1, keepdim=True, dtype=scale.dtype)
        del terms
        return active.mul_(scale), activation.gradient(pre, z.mul_(scale)), d_scale

    def combine(self, rows: Tensor, plan: Plan) -> Tensor:
        """Sum each token's rows in slot order, with no atomics and no [T, k, h] copy: [R, h] to [T, h]."""
        return F.embedding_bag(plan.row, rows, mode="sum", padding_idx=len(rows) - 1)


class LoopGemms:
    """Calls `mm` for each expert, on any device, dtype and shape. It reads the group sizes on the host."""

    def unsuitable(self, device: torch.device, dtype: torch.dtype, hidden: int, ffn: int) -> str | None:
        return None

    def forward(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return self.input_grad(rows, weights.mT, ends)

    def input_grad(self, grad: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        product = grad.new_empty(len(grad), weights.shape[2])
        for expert, span in _spans(ends):
            torch.mm(grad[span], weights[expert], out=product[span])
        return product

    def weight_grad(self, total: Tensor, grad: Tensor, rows: Tensor, ends: Tensor) -> None:
        for expert, span in _spans(ends):
            add_product(total[expert], grad[span].T, rows[span])


class GroupedMmGemms:
    """Calls `grouped_mm` once for all experts. The group sizes stay on the device."""

    def unsuitable(self, device: torch.device, dtype: torch.dtype, hidden: int, ffn: int) -> str | None:
        if dtype not in (torch.float32, torch.bfloat16, torch.float16):
            return f"it does not take {dtype}"
        step = _ALIGNMENT // dtype.itemsize
        if hidden % step or ffn % step:
            return f"the hidden size ({hidden}) and the experts' ffn size ({ffn}) must be multiples of {step}"
        return None

    def forward(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return self.input_grad(rows, weights.mT, ends)

    def input_grad(self, grad: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        if weights.storage_offset() * weights.itemsize % _ALIGNMENT:  # A slice of a flat buffer.
            weights = weights.clone()
        return F.grouped_mm(grad, weights, offs=ends)

    def weight_grad(self, total: Tensor, grad: Tensor, rows: Tensor, ends: Tensor) -> None:
        # Torch can neither accumulate nor widen.
        product = F.grouped_mm(grad.T, rows, offs=ends)
        if product.is_cuda and hardware.capability(product.device)[0] > 9:
            idle = ends.diff(prepend=ends.new_zeros(1)) == 0  # Blackwell leaves their results unwritten.
            product.masked_fill_(idle[:, None, None], 0)
        total += product


def _spans(ends: Tensor) -> Iterator[tuple[int, slice]]:
    for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if end > start:
            yield expert, slice(start, end)
