"""The depth and widths of a model, and the form of its MLPs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role
from megatron.core.transformer._features import has_dense_layers

if TYPE_CHECKING:
    pass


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
    bias_activation_fusion: bool = False
    """With linear biases this selects the tanh form of GELU, which Megatron's fused kernel computes."""
    add_bias_linear: bool = option(
        True, "No biases in linear layers.", role=Role.SHAPE, flags=("--disable-bias-linear",)
    )
