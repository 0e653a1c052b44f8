"""What follows from the settings of experts and routers. `c` is a config, or a run's flags."""

from typing import TYPE_CHECKING, Any

from megatron.core.transformer._features import as_list

if TYPE_CHECKING:
    from megatron.core.transformer.transformer_config import TransformerConfig

QUANTILES = "quantile_balancing"


def expert_channels(c: "TransformerConfig") -> int:
    """Count the channels of a token as it travels to the routed experts, and back."""
    return c.moe_latent_size or c.hidden_size


def uses_quantiles(c: Any) -> bool:
    return QUANTILES in as_list(c.moe_router_load_balancing_type)


def balanced_choice(c: Any) -> str | None:
    """Name the type of balancing, if it is one that changes the choice of experts instead of the loss."""
    kinds = as_list(c.moe_router_load_balancing_type)
    return next((kind for kind in kinds if kind in ("sinkhorn", QUANTILES)), None)
