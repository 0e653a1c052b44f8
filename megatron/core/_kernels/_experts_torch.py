"""The experts as one algorithm over a few primitives, and two sets of those written in torch.

A back end replaces primitives, never the algorithm. Per expert, with s the routing weight of each row:

    H = X[token] W1' + b1           Z = dO[token] W2
    A = activation(H)               ds = <Z, A> + <dO[token], b2>
    Y = (s A) W2' + s b2            dH = activation'(H) s Z
    O = sum over slots of Y         dX = sum over slots of dH W1

Y is never needed again, because <dO, Y> is s ds.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.core._kernels._autograd import add_product
from megatron.core._kernels._experts_types import ExpertGradients, Layer
from megatron.core._kernels.activation import Activation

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
        """[R]: the expert of each row."""
        rows = torch.arange(len(self.pair), dtype=torch.int32, device=self.ends.device)
        return torch.searchsorted(self.ends, rows, right=True).clamp_(max=len(self.ends) - 1)


class TorchExperts:
    """One `mm` per expert: any device, dtype and shape, but it reads the group sizes on the host."""

    def unsuitable(
        self, device: torch.device, dtype: torch.dtype, activation: Activation, hidden: int, ffn: int
    ) -> str | None:
        return None

    def forward(
        self, layer: Layer, expert_ids: Tensor, assignments: int | None, for_backward: bool
    ) -> tuple[Tensor, Sequence[Tensor]]:
        w1, w2, b1, b2 = layer.weights
        plan = self.plan(expert_ids, len(w1), assignments)
        scale = layer.probs.flatten()[plan.pair, None]
        pre = self.gmm(self.gather(layer.tokens, plan), w1.mT, plan)
        if b1 is not None:
            pre += b1[plan.experts()]
        rows = self.gmm(self.act(pre, scale, layer.activation), w2.mT, plan)
        if b2 is not None:
            rows.addcmul_(b2[plan.experts()], scale)
        return self.combine(rows, plan), (pre, *plan)

    def backward(
        self, layer: Layer, saved: Sequence[Tensor], grad: Tensor, into: ExpertGradients
    ) -> tuple[Tensor, Tensor]:
        w1, w2, _, b2 = layer.weights
        pre, plan = saved[0], Plan(*saved[1:])
        scale = layer.probs.flatten()[plan.pair, None]
        d_rows = self.gather(grad, plan)
        scaled, d_pre, d_scale = self.dact(pre, scale, self.gmm(d_rows, w2, plan), layer.activation)
        if b2 is not None:
            d_scale += (d_rows * b2[plan.experts()]).sum(1, keepdim=True, dtype=d_scale.dtype)
        if into.w2 is not None:
            self.gmm_wgrad(into.w2, d_rows, scaled, plan)
        if into.b2 is not None:
            self._bias_grad(into.b2, d_rows, scale, plan)
        del d_rows, scaled
        if into.w1 is not None:
            self.gmm_wgrad(into.w1, d_pre, self.gather(layer.tokens, plan), plan)
        if into.b1 is not None:
            self._bias_grad(into.b1, d_pre, torch.ones_like(scale), plan)
        d_scale[-1].zero_()
        return self.combine(self.gmm(d_pre, w1, plan), plan), d_scale.flatten()[plan.row]

    def _bias_grad(self, total: Tensor, rows: Tensor, scale: Tensor, plan: Plan) -> None:
        """total[e] += the sum of scale * rows over expert e. A GEMM, since `index_add_` uses atomics."""
        columns = scale.to(rows.dtype).repeat(1, _ALIGNMENT // rows.itemsize)
        sums = total.new_zeros(*total.shape, columns.shape[1])
        self.gmm_wgrad(sums, rows, columns, plan)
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
        """[T, h] to [R, h]."""
        return tokens.index_select(0, plan.pair // plan.row.shape[1])

    def gmm(self, rows: Tensor, matrices: Tensor, plan: Plan) -> Tensor:
        """[R, a] times each row's own matrix of [E, a, b]."""
        product = rows.new_empty(len(rows), matrices.shape[2])
        for expert, span in _spans(plan):
            torch.mm(rows[span], matrices[expert], out=product[span])
        return product

    def gmm_wgrad(self, total: Tensor, left: Tensor, right: Tensor, plan: Plan) -> None:
        """total[e] += left' right over the rows of expert e: [E, a, b] from [R, a] and [R, b]."""
        for expert, span in _spans(plan):
            add_product(total[expert], left[span].T, right[span])

    def act(self, pre: Tensor, scale: Tensor, activation: Activation) -> Tensor:
        """s A"""
        active = activation(pre)
        return torch.mul(active, scale, out=active.new_empty(active.shape))

    def dact(
        self, pre: Tensor, scale: Tensor, z: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor, Tensor]:
        """s A, dH and <Z, A>. Overwrites `z`."""
        with torch.enable_grad():
            pre = pre.detach().requires_grad_()
            active = activation(pre)
        d_scale = (z.to(scale.dtype) * active).sum(1, keepdim=True)
        (d_pre,) = torch.autograd.grad(active, pre, z.mul_(scale))
        return torch.mul(active, scale, out=active.new_empty(active.shape)), d_pre, d_scale

    def combine(self, rows: Tensor, plan: Plan) -> Tensor:
        """[R, h] to [T, h]: each token sums its rows in slot order, with no atomics and no [T, k, h] copy."""
        return F.embedding_bag(plan.row, rows, mode="sum", padding_idx=len(rows) - 1)


class GroupedMmExperts(TorchExperts):
    """One `grouped_mm` for all experts. The group sizes stay on the device."""

    def unsuitable(
        self, device: torch.device, dtype: torch.dtype, activation: Activation, hidden: int, ffn: int
    ) -> str | None:
        if dtype not in (torch.float32, torch.bfloat16, torch.float16):
            return f"it does not take {dtype}"
        step = _ALIGNMENT // dtype.itemsize
        if hidden % step or ffn % step:
            return f"the hidden size ({hidden}) and the experts' ffn size ({ffn}) must be multiples of {step}"
        return None

    def gmm(self, rows: Tensor, matrices: Tensor, plan: Plan) -> Tensor:
        if matrices.storage_offset() * matrices.itemsize % _ALIGNMENT:  # A slice of a flat buffer.
            matrices = matrices.clone()
        return F.grouped_mm(rows, matrices, offs=plan.ends)

    def gmm_wgrad(self, total: Tensor, left: Tensor, right: Tensor, plan: Plan) -> None:
        idle = plan.ends.diff(prepend=plan.ends.new_zeros(1)) == 0
        # Some GPUs leave the result for an empty group unwritten.
        total += F.grouped_mm(left.T, right, offs=plan.ends).masked_fill_(idle[:, None, None], 0)


def _spans(plan: Plan) -> Iterator[tuple[int, slice]]:
    ends = plan.ends.tolist()
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if end > start:
            yield expert, slice(start, end)
