"""Makes the plain torch parameters of a user's parts train alike in every layout."""

from torch import nn

from megatron.core._base.sharding import Sharding
from megatron.core.transformer.transformer_config import TransformerConfig


def place_plain_parameters(model: nn.Module, config: TransformerConfig) -> None:
    """Give each one the model's dtype, and sum its gradient over TP if it sees only part of the work."""
    model.to(config.params_dtype)
    if config.sequence_parallel:
        _sum_over_tp(model)
    for module in model.modules():
        for name in getattr(module, "parts_that_see_own_heads", ()):
            if isinstance(part := getattr(module, name, None), nn.Module):
                _sum_over_tp(part)


def _sum_over_tp(part: nn.Module) -> None:
    """Mark the gradient of each plain parameter as a partial sum, unless its `sequence_parallel` is False."""
    for module in part.modules():
        for name, parameter in module.named_parameters(recurse=False):
            shardings = vars(module).setdefault("_shardings", {})
            if name not in shardings and getattr(parameter, "sequence_parallel", True):
                shardings[name] = Sharding(tuple(parameter.shape), partial_over=("tp",))
