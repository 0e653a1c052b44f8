"""The two projections between which latent experts work."""

import copy

from torch import Tensor

from megatron.core._base.sharded_module import ShardedModule
from megatron.core._base.sharding import Sharding
from megatron.core._initialization import InitMethod, add_parameter
from megatron.core._kernels.linear import linear
from megatron.core.transformer.transformer_config import TransformerConfig


class LatentProjection(ShardedModule):
    """Projects tokens, whole on every TP rank. Each projects other tokens, so their gradients are summed."""

    def __init__(self, inputs: int, outputs: int, init: InitMethod, config: TransformerConfig) -> None:
        super().__init__()
        matrix, vector = (Sharding(shape, partial_over=("tp",)) for shape in [(outputs, inputs), (outputs,)])
        self.weight = add_parameter(self, "weight", matrix, init, config, "latent_projection")
        self.bias = add_parameter(self, "bias", vector, 0.0, config) if config.add_bias_linear else None

    def forward(self, tokens: Tensor) -> tuple[Tensor, None]:
        return linear(tokens, self.weight, self.bias), None


def config_of_experts(config: TransformerConfig) -> TransformerConfig:
    """Give routed experts their tokens' width as `hidden_size`, so that a user's own need no change."""
    if not config.moe_latent_size:
        return config
    narrow = copy.copy(config)
    narrow.hidden_size = config.moe_latent_size
    return narrow
