"""The experts' algorithm with our kernels in place of torch's operations."""

import torch
from torch import Tensor

from megatron.core._kernels import _triton
from megatron.core._kernels._experts_torch import Plan, TorchExperts
from megatron.core._kernels._experts_types import Layer
from megatron.core._kernels._triton import fused, plan, rows
from megatron.core._kernels._triton.gemms import add_weight_grad
from megatron.core._kernels.activation import UNKNOWN_FUNCTION, Activation
from megatron.core._parallel.weight_pass import add_later


class TritonExperts(TorchExperts):
    """Launches one kernel for each step between the GEMMs."""

    index_dtype = torch.int32
    plan = staticmethod(plan.plan)
    gather = staticmethod(rows.gather)
    act = staticmethod(rows.act)
    dact = staticmethod(rows.dact)
    combine = staticmethod(rows.combine)

    def unsuitable(
        self, device: torch.device, dtype: torch.dtype, activation: Activation, hidden: int, ffn: int
    ) -> str | None:
        if activation.name is None:
            return UNKNOWN_FUNCTION
        if not 0 < hidden * ffn < 2**31:
            return f"an expert's second matrix ({hidden} x {ffn}) must have from 1 to 2^31 - 1 weights"
        return super().unsuitable(device, dtype, activation, hidden, ffn) or _triton.unsuitable(device, dtype)


class FusedExperts(TritonExperts):
    """The GEMMs gather their own rows and apply the activation, so X[token], dO[token] and Z never exist."""

    up = staticmethod(fused.up)

    def down_grad(
        self, layer: Layer, pre: Tensor, scale: Tensor, grad: Tensor, d_w2: Tensor | None, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        scaled, d_pre, d_scale = fused.down_grad(layer, pre, scale, grad, plan)
        if d_w2 is not None:
            add_later(add_weight_grad, d_w2, grad, scaled, plan.ends, plan, "grad")
        return d_pre, d_scale

    def up_weight_grad(self, d_w1: Tensor, d_pre: Tensor, tokens: Tensor, plan: Plan) -> None:
        add_weight_grad(d_w1, d_pre, tokens, plan.ends, plan, gather="rows")
