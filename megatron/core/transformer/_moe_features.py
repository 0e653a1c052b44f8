"""What follows from the settings of experts and routers. `c` is a config, or a run's flags."""

from typing import TYPE_CHECKING, Any

from megatron.core.transformer._features import as_list

if TYPE_CHECKING:
    from megatron.core.transformer.transformer_config import TransformerConfig

QUANTILES = "quantile_balancing"


def expert_channels(c: "TransformerConfig") -> int:
    """Count the channels of a token as it travels to the routed experts, and back."""
    return c.moe_latent_size or c.hidden_size


def replica_obstacle(c: Any, expert_ranks: int | None = None) -> str | None:
    """Say why no expert can be copied. `expert_ranks` stands in for the config's expert-parallel size."""
    if not c.num_moe_experts:
        return "the model has no experts"
    if (expert_ranks or c.expert_model_parallel_size) == 1:
        return "every rank has all experts with --expert-model-parallel-size 1"
    if c.fp8:
        return "Transformer Engine keeps FP8's scales with each expert's own weights"
    return None


def spare_slots(c: Any, expert_ranks: int | None = None) -> int:
    """Count each rank's slots for copies of experts. It has no use for more than the others have experts."""
    if replica_obstacle(c, expert_ranks):
        return 0
    local = c.num_moe_experts // (expert_ranks or c.expert_model_parallel_size)
    return min(c.moe_num_replica_experts, c.num_moe_experts - local)


def uses_quantiles(c: Any) -> bool:
    return QUANTILES in as_list(c.moe_router_load_balancing_type)


def balanced_choice(c: Any) -> str | None:
    """Name the type of balancing, if it is one that changes the choice of experts instead of the loss."""
    kinds = as_list(c.moe_router_load_balancing_type)
    return next((kind for kind in kinds if kind in ("sinkhorn", QUANTILES)), None)
