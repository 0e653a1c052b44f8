"""The config's LayerNorm or RMSNorm."""

from torch import Tensor

from megatron.core._initialization import add_parameter
from megatron.core._kernels.norm import layer_norm, rms_norm
from megatron.core._sharded_module import ShardedModule
from megatron.core._sharding import Sharding
from megatron.core.transformer.transformer_config import TransformerConfig


class Norm(ShardedModule):
    """`per_head` marks a norm of which each tensor-parallel rank sees only its own heads."""

    def __init__(
        self, config: TransformerConfig, hidden_size: int, eps: float, per_head: bool = False
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered = eps, config.layernorm_zero_centered_gamma
        sharding = Sharding((hidden_size,), partial_over=("tp",) * (per_head or config.sequence_parallel))
        self.weight = add_parameter(self, "weight", sharding, 0.0 if self.zero_centered else 1.0, config)
        is_layer_norm = config.normalization == "LayerNorm"
        self.bias = add_parameter(self, "bias", sharding, 0.0, config) if is_layer_norm else None

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight + 1 if self.zero_centered else self.weight
        normed = (
            rms_norm(x, gain, self.eps) if self.bias is None else layer_norm(x, gain, self.bias, self.eps)
        )
        return normed.to(self.weight.dtype)
