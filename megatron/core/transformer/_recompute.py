"""Which parts of a model are computed again in backward instead of being saved."""

from collections.abc import Callable
from typing import Any

from megatron.core.tensor_parallel import checkpoint
from megatron.core.transformer._features import as_list
from megatron.core.transformer.transformer_config import TransformerConfig


def selectively(
    config: TransformerConfig, parts: str | tuple[str, ...], function: Callable[..., Any], *inputs: Any
) -> Any:
    """Call `function(*inputs)`, and again in backward if the config recomputes one of `parts`."""
    if is_recomputed(config, parts):
        return checkpoint(function, False, *inputs)
    return function(*inputs)


def is_recomputed(config: TransformerConfig, parts: str | tuple[str, ...]) -> bool:
    chosen = config.recompute_modules or ["core_attn"]
    return config.recompute_granularity == "selective" and any(part in chosen for part in as_list(parts))


def layer_runs(config: TransformerConfig, layers: int) -> list[tuple[range, bool]]:
    """Cut a stage's layers into runs, and say of each whether it is recomputed as one."""
    count = config.recompute_num_layers
    if config.recompute_granularity != "full" or count is None:
        return [(range(layers), False)]
    if config.recompute_method == "uniform":
        return [(range(layers)[start : start + count], True) for start in range(0, layers, count)]
    return [(range(layer, layer + 1), layer < count) for layer in range(layers)]
