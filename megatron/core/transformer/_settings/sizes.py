"""The depth and widths of a model, and the form of its MLPs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role
from megatron.core._kernels.activation import Activation, gelu_tanh
from megatron.core.transformer._features import has_dense_layers


@dataclass(kw_only=True)
class SizeSettings(Config):
    """Model: sizes."""

    num_layers: int = option(None, "Transformer layers.", role=Role.SHAPE, required=True, min=1, max=2048)
    hidden_size: int = option(
        None, "Width of the residual stream.", role=Role.SHAPE, required=True, min=1, max=2**18
    )
    ffn_hidden_size: int = option(
        None,
        "MLP width. Default: 4 x hidden size, or 8/3 x hidden size rounded down to 64 with --swiglu.",
        role=Role.SHAPE,
        when=has_dense_layers,
        tolerated=True,
        min=1,
        max=2**22,
        derive=lambda c: 4 * c.hidden_size,
    )
    activation_func: Callable[[Tensor], Tensor] = F.gelu
    gated_linear_unit: bool = False
    glu_linear_offset: float = option(
        0.0,
        "Added to the linear half of a gated activation.",
        role=Role.BEHAVIOUR,
        when=lambda c: c.gated_linear_unit,
    )
    activation_func_clamp_value: float | None = option(
        None,
        "In a gated activation, cut the gate above at this, and the linear half on both sides.",
        role=Role.BEHAVIOUR,
        when=lambda c: c.gated_linear_unit,
        above=0,
        max=torch.finfo(torch.float16).max,
    )
    bias_activation_fusion: bool = False
    """With linear biases this selects the tanh form of GELU, which Megatron's fused kernel computes."""
    add_bias_linear: bool = option(
        True, "No biases in linear layers.", role=Role.SHAPE, flags=("--disable-bias-linear",)
    )

    @property
    def mlp_activation(self) -> Activation:
        """Return the activation of dense MLPs, experts and shared experts."""
        function, limit = self.activation_func, self.activation_func_clamp_value
        if function is F.gelu and self.bias_activation_fusion and self.add_bias_linear:
            function = gelu_tanh
        limit = None if limit is None else float(limit)
        return Activation(function, self.gated_linear_unit, float(self.glu_linear_offset), limit)
