"""Megatron's count of model FLOPs, behind `--log-throughput`."""

from typing import Any


def flops_per_token(config: Any, seq_length: int, vocab_size: int) -> int:
    """Forward and backward FLOPs of the model that the `TransformerConfig` describes.

    Attention counts as causal, so halved. Routers and recomputation are left out.
    """
    hidden, heads, head_size = config.hidden_size, config.num_attention_heads, config.kv_channels
    attention = 2 * hidden * head_size * (heads + config.num_query_groups) + seq_length * heads * head_size
    moe_layers = sum(config.moe_layer_pattern) if config.num_moe_experts else 0
    widths = (config.num_layers - moe_layers) * config.ffn_hidden_size
    if moe_layers:
        shared = config.moe_shared_expert_intermediate_size or 0
        widths += moe_layers * (config.moe_router_topk * config.moe_ffn_hidden_size + shared)
    mlps = (3 if config.gated_linear_unit else 2) * hidden * widths
    return 6 * (config.num_layers * attention + mlps + hidden * vocab_size)
