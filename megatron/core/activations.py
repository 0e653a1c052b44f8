"""Values for a config's `activation_func` that torch lacks. The kernels know them."""

from megatron.core._kernels.activation import quick_gelu, squared_relu

__all__ = ["quick_gelu", "squared_relu"]
