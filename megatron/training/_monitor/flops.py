"""Megatron's count of model FLOPs, behind `--log-throughput`."""

from typing import Any


def flops_per_token(config: Any, seq_length: int, vocab_size: int) -> int:
    """Forward and backward FLOPs of the model that the `TransformerConfig` describes.

    Attention counts as causal, so halved, whatever its window. Routers and recomputation are left out.
    """
    hidden, depths = config.hidden_size, config.mtp_num_layers or 0
    layers = config.moe_layer_pattern + config.moe_layer_pattern[-1:] * depths
    widths = sum(_active_width(config) if is_moe else config.ffn_hidden_size for is_moe in layers)
    mlps = (3 if config.gated_linear_unit else 2) * hidden * widths
    projections, head_sizes = (_latent if config.multi_latent_attention else _grouped)(config)
    outputs = (1 + depths) * hidden * vocab_size + depths * (3 * hidden + 2 * hidden**2)
    scores = len(layers) * seq_length * config.num_attention_heads * head_sizes
    return 6 * (len(layers) * projections + mlps + outputs) + 3 * scores


def _active_width(c: Any) -> int:
    return c.moe_router_topk * c.moe_ffn_hidden_size + (c.moe_shared_expert_intermediate_size or 0)


def _grouped(c: Any) -> tuple[int, int]:
    """The weights of one layer's attention, and the size of a key head plus that of a value head."""
    return 2 * c.hidden_size * c.kv_channels * (c.num_attention_heads + c.num_query_groups), 2 * c.kv_channels


def _latent(c: Any) -> tuple[int, int]:
    hidden, heads, key_size = c.hidden_size, c.num_attention_heads, c.qk_head_dim + c.qk_pos_emb_head_dim
    queries = c.q_lora_rank * (hidden + heads * key_size + 1) if c.q_lora_rank else hidden * heads * key_size
    keys_and_values = c.kv_lora_rank * (hidden + heads * (c.qk_head_dim + c.v_head_dim) + 1)
    shared_key, output = hidden * c.qk_pos_emb_head_dim, heads * c.v_head_dim * hidden
    return queries + keys_and_values + shared_key + output, key_size + c.v_head_dim
