"""The non-linearity between an MLP's two matrices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._base.errors import UserError
from megatron.core._kernels._operator import operator
from megatron.core._kernels._optional import triton_kernels

aten = torch.ops.aten
_QUICK = 1.702


def squared_relu(x: Tensor) -> Tensor:
    """Return max(x, 0) squared."""
    return F.relu(x).square()


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def quick_gelu(x: Tensor) -> Tensor:
    """Return x sigmoid(1.702 x), which is close to GELU."""
    return x * torch.sigmoid(_QUICK * x)


FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": gelu_tanh,
    "silu": F.silu,
    "relu": F.relu,
    "squared_relu": squared_relu,
    "quick_gelu": quick_gelu,
}
"""Those that the kernels know, in the order of the enum in csrc/cpu/kernels.h."""
UNKNOWN_FUNCTION = f"it knows only the activations {', '.join(FUNCTIONS)}"

_TIMES_SLOPE: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "gelu": lambda grad, x, out: aten.gelu_backward.grad_input(grad, x, grad_input=out),
    "gelu_tanh": lambda grad, x, out: aten.gelu_backward.grad_input(
        grad, x, approximate="tanh", grad_input=out
    ),
    "silu": lambda grad, x, out: aten.silu_backward.grad_input(grad, x, grad_input=out),
    "relu": lambda grad, x, out: aten.threshold_backward.grad_input(grad, x, 0, grad_input=out),
    "squared_relu": lambda grad, x, out: torch.mul(grad, x.relu().mul_(2), out=out),
    "quick_gelu": lambda grad, x, out: aten.silu_backward.grad_input(grad, _QUICK * x, grad_input=out),
}


@dataclass(frozen=True)
class Activation:
    """If gated, function(min(gate, limit)) x (clamp(up, -limit, limit) + offset). Otherwise the function."""

    function: Callable[[Tensor], Tensor]
    gated: bool
    offset: float = 0.0
    limit: float | None = None

    def __post_init__(self) -> None:
        if not self.gated and (self.offset or self.limit is not None):
            raise UserError(
                "--glu-linear-offset and --activation-func-clamp-value act on a gated activation; "
                "drop them, or give --swiglu or --quick-geglu (gated_linear_unit in a config)."
            )

    @staticmethod
    def named(function: str, gated: bool, offset: float, limit: float | None) -> "Activation":
        """Undo `flattened`."""
        return Activation(FUNCTIONS[function], gated, offset, limit)

    def flattened(self) -> tuple[str, bool, float, float | None]:
        """Give one of `FUNCTIONS` as values that an operator can take."""
        return self.name or "", self.gated, self.offset, self.limit

    @property
    def name(self) -> str | None:
        """Name the function, or return None for one of the user's own."""
        for name, function in FUNCTIONS.items():
            if function is self.function:
                return name
        return None

    def __call__(self, x: Tensor) -> Tensor:
        """Map [..., f] to [..., f]; if gated, [..., 2f] with the gate half first."""
        if not self.gated:
            return self.function(x)
        gate, up = self._halves(x)
        return self.function(gate) * up

    def value(self, x: Tensor) -> Tensor:
        """Compute the activation with no gradient, in one new tensor."""
        if self.name is None:  # It might return its argument.
            return self(x).clone(memory_format=torch.contiguous_format)
        if not self.gated:
            return self.function(x)
        gate, up = self._halves(x)
        return self.function(gate).mul_(up)

    def gradient(self, x: Tensor, grad: Tensor) -> Tensor:
        """Return the gradient of `x`. Both halves are written in place, so nothing is joined afterwards."""
        if self.name is None:
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                return torch.autograd.grad(self(x), x, grad)[0]
        d_x = x.new_empty(x.shape)
        times_slope = _TIMES_SLOPE[self.name]
        if not self.gated:
            return times_slope(grad, x, d_x)
        gate, up = self._halves(x)
        d_gate, d_up = d_x.chunk(2, dim=-1)
        times_slope(grad * up, gate, d_gate)
        torch.mul(self.function(gate), grad, out=d_up)
        if self.limit is not None:
            gate, up = x.chunk(2, dim=-1)
            d_gate.masked_fill_(gate > self.limit, 0)
            d_up.masked_fill_(up.abs() > self.limit, 0)
        return d_x

    def _halves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the function's argument, and what its value is multiplied by."""
        gate, up = x.chunk(2, dim=-1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.offset:
            up = up + self.offset
        return gate, up


def input_width(ffn: int, gated: bool) -> int:
    """Return the width before an activation whose output is `ffn` wide."""
    return 2 * ffn if gated else ffn


def output_width(width: int, gated: bool) -> int:
    return width // 2 if gated else width


def activate(x: Tensor, activation: Activation, kernel: str) -> Tensor:
    """Return `activation(x)`. Triton and the flags' gated forms keep only `x` for backward."""
    if kernel == "triton" or (activation.gated and activation.name in ("silu", "quick_gelu")):
        return _Activate.apply(x, kernel, activation)
    return activation(x)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: str, activation: Activation) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x)
        ctx.kernel, ctx.activation = kernel, activation
        return _activation(x, kernel, *activation.flattened())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        return _activation_backward(x, grad, ctx.kernel, *ctx.activation.flattened()), None, None


def _like_output(x: Tensor, kernel: str, function: str, gated: bool, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], output_width(x.shape[-1], gated))


@operator(_like_output)
def _activation(
    x: Tensor, kernel: str, function: str, gated: bool, offset: float, limit: float | None
) -> Tensor:
    activation = Activation.named(function, gated, offset, limit)
    if kernel == "triton":
        return triton_kernels("activation").value(x, activation)
    return activation.value(x)


@operator(lambda x, *_: x.new_empty(x.shape))
def _activation_backward(
    x: Tensor, grad: Tensor, kernel: str, function: str, gated: bool, offset: float, limit: float | None
) -> Tensor:
    activation = Activation.named(function, gated, offset, limit)
    if kernel == "triton":
        return triton_kernels("activation").gradient(x, grad.contiguous(), activation)
    return activation.gradient(x, grad)
