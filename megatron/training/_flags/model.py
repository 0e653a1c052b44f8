"""Model flags that are no field of TransformerConfig, or whose default differs on the command line."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import lcm
from typing import Any

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role
from megatron.core.transformer._features import has_dense_layers, is_latent, rotates


def _ffn_width(c: Any) -> int:
    """With a gate, 2/3 of the usual width keeps the parameter count."""
    return max(8 * c.hidden_size // 3 // 64 * 64, 64) if c.swiglu else 4 * c.hidden_size


def _check_activation(c: Any) -> Iterator[str]:
    if c.swiglu and c.squared_relu:
        yield "--swiglu and --squared-relu exclude each other; keep one."


def _check_length(c: Any) -> Iterator[str]:
    if c.seq_length > c.max_position_embeddings:
        yield (
            f"--seq-length {c.seq_length} is more than --max-position-embeddings "
            f"{c.max_position_embeddings}; raise that."
        )


def _check_sequence_split(c: Any) -> Iterator[str]:
    cp, tp = c.context_parallel_size, c.tensor_model_parallel_size
    by_tp = tp > 1 and (c.sequence_parallel or c.num_moe_experts)
    reasons = [f"2 x --context-parallel-size {cp}"] * (cp > 1)
    reasons += [f"--tensor-model-parallel-size {tp}"] * bool(by_tp)
    unit = lcm(2 * cp if cp > 1 else 1, cp * tp if by_tp else 1)
    if c.seq_length % unit:
        below = c.seq_length // unit * unit
        yield (
            f"--seq-length {c.seq_length} cannot be split over {' and '.join(reasons)}; "
            f"use a multiple of {unit}, such as {below or unit}."
        )


def _check_positions(c: Any) -> Iterator[str]:
    kind = c.position_embedding_type
    if not c.add_position_embedding and kind == "learned_absolute":
        yield "--no-position-embedding is only an old companion of rope; use --position-embedding-type none."
    if kind in ("rope", "yarn") and not c.multi_latent_attention and c.kv_channels:
        width = int(c.kv_channels * c.rotary_percent)
        if width % 2 or not width:
            yield (
                f"--rotary-percent {c.rotary_percent} of a head of {c.kv_channels} is {width} channels; "
                "change it or --kv-channels so that an even number rotate."
            )


def _check_scaling(c: Any) -> Iterator[str]:
    is_scaled = c.use_rope_scaling or (c.rotary_seq_len_interpolation_factor or 1) != 1
    if is_scaled and (c.multi_latent_attention or c.position_embedding_type == "yarn"):
        yield (
            "--use-rope-scaling and --rotary-seq-len-interpolation-factor combine with neither YaRN nor "
            "--multi-latent-attention; use --rotary-scaling-factor."
        )


def _check_groups(c: Any) -> Iterator[str]:
    if c.group_query_attention and c.multi_latent_attention:
        yield "--group-query-attention and --multi-latent-attention exclude each other; keep one."


@dataclass(kw_only=True)
class ModelFlags(Config):
    """Model: size, activation, positions and vocabulary."""

    num_layers: int = option(None, "Transformer layers.", role=Role.SHAPE, required=True, min=1)
    hidden_size: int = option(None, "Width of the residual stream.", role=Role.SHAPE, required=True, min=1)
    seq_length: int = option(
        None, "Tokens in each sample.", role=Role.DATA_ORDER, inherited=True, required=True, min=1
    )
    max_position_embeddings: int = option(
        None,
        "Longest sequence of the model.",
        role=Role.SHAPE,
        when=lambda c: c.position_embedding_type == "learned_absolute",
        tolerated=True,
        required=True,
        min=1,
    )
    swiglu: bool = option(False, "SiLU-gated MLPs, instead of GELU.", role=Role.SHAPE)
    squared_relu: bool = option(False, "Squared ReLU, instead of GELU.", role=Role.SHAPE)
    bias_gelu_fusion: bool = option(
        True,
        "With linear biases, the exact GELU instead of its tanh form.",
        role=Role.BEHAVIOUR,
        when=lambda c: c.add_bias_linear and not c.swiglu and not c.squared_relu,
        tolerated=True,
        flags=("--no-bias-gelu-fusion",),
    )
    ffn_hidden_size: int = option(
        None,
        "MLP width. Default: 4 x hidden size; with --swiglu, 2/3 of that, rounded down to a multiple of 64.",
        role=Role.SHAPE,
        when=has_dense_layers,
        tolerated=True,
        min=1,
        derive=_ffn_width,
    )
    group_query_attention: bool = option(
        False,
        "Use --num-query-groups key and value heads, by default 1.",
        role=Role.SHAPE,
        effect=lambda c: c.num_query_groups != c.num_attention_heads,
    )
    untie_embeddings_and_output_weights: bool = option(
        False, "Give the output layer its own matrix.", role=Role.SHAPE
    )
    position_embedding_type: str = option(
        "learned_absolute",
        "How positions are encoded.",
        role=Role.BEHAVIOUR,
        choices=("learned_absolute", "rope", "yarn", "none"),
    )
    use_rotary_position_embeddings: bool = option(
        False, "Old spelling of --position-embedding-type rope.", role=Role.OPERATION
    )
    add_position_embedding: bool = option(
        True, "Old companion of rope; no effect.", role=Role.OPERATION, flags=("--no-position-embedding",)
    )
    rotary_base: float = option(
        10000, "Base of the rotary frequencies.", role=Role.BEHAVIOUR, when=rotates, above=0
    )
    rotary_percent: float = option(
        1.0, "Share of each head that rotates.", role=Role.SHAPE, when=rotates, above=0, max=1
    )
    rotary_seq_len_interpolation_factor: float | None = option(
        None, "Divide positions by this.", role=Role.BEHAVIOUR, when=rotates, above=0
    )
    use_rope_scaling: bool = option(
        False, "Slow the low rotary frequencies, as Llama 3.1 does.", role=Role.BEHAVIOUR, when=rotates
    )
    rope_scaling_factor: float = option(
        8.0,
        "How much --use-rope-scaling slows them.",
        role=Role.BEHAVIOUR,
        when=lambda c: c.use_rope_scaling,
        above=0,
    )
    q_lora_rank: int | None = option(
        None,
        "Latent attention: width of the queries' latent, if any.",
        role=Role.SHAPE,
        when=is_latent,
        min=1,
    )
    kv_lora_rank: int = option(
        32,
        "Latent attention: width of the latent of keys and values.",
        role=Role.SHAPE,
        when=is_latent,
        min=1,
    )
    make_vocab_size_divisible_by: int = option(
        128,
        "Pad the embedding to a multiple of this x TP. Padding never enters the softmax.",
        role=Role.SPEED,
        min=1,
    )
    padded_vocab_size: int | None = option(
        None, "Rows of the embedding, instead of the padding rule.", role=Role.SPEED, min=1
    )

    _rules = (
        _check_activation,
        _check_length,
        _check_sequence_split,
        _check_positions,
        _check_scaling,
        _check_groups,
    )
