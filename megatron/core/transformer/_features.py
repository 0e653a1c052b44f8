"""Which features a model uses, and so which of its fields it reads. `c` is a config, or a run's flags."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron.core.transformer.transformer_config import TransformerConfig


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def has_experts(c: "TransformerConfig") -> bool:
    return bool(c.num_moe_experts)


def moe_layers(c: "TransformerConfig") -> list[bool]:
    """Say of each layer whether it is an MoE layer."""
    if not c.num_moe_experts:
        return [False] * c.num_layers
    if isinstance(c.moe_layer_freq, int):
        return [layer % c.moe_layer_freq == 0 for layer in range(c.num_layers)]
    return [bool(entry) for entry in c.moe_layer_freq]


def has_dense_layers(c: "TransformerConfig") -> bool:
    return not all(moe_layers(c))


def has_capacity(c: "TransformerConfig") -> bool:
    return c.moe_expert_capacity_factor is not None and c.moe_expert_capacity_factor >= 0


def uses_sinkhorn(c: Any) -> bool:
    return "sinkhorn" in as_list(c.moe_router_load_balancing_type)


def is_latent(c: "TransformerConfig") -> bool:
    return c.multi_latent_attention


def has_linear_attention(c: "TransformerConfig") -> bool:
    return c.experimental_attention_variant is not None


def linear_layers(c: "TransformerConfig") -> list[bool]:
    """Say of each layer whether it has linear attention."""
    freq = c.linear_attention_freq
    if not has_linear_attention(c) or freq is None:
        return [False] * c.num_layers
    if isinstance(freq, int):
        return [number % freq != 0 for number in range(1, c.num_layers + 1)]
    return [bool(entry) for entry in freq]


def rotates(c: Any) -> bool:
    return c.position_embedding_type in ("rope", "yarn") or is_latent(c)


def uses_yarn(c: Any) -> bool:
    return (c.rope_type if is_latent(c) else c.position_embedding_type) == "yarn"
