"""The settings of attention, and their rules."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from megatron.core._base.divisors import divisor_list, indivisible
from megatron.core._base.options import Config, Rule, option
from megatron.core._base.roles import Role
from megatron.core._kernels._attention_types import UNLIMITED
from megatron.core.transformer._features import as_list, rotates, uses_yarn
from megatron.core.transformer._layer_pattern import list_problems, parse_layer_freq
from megatron.core.transformer._settings import context_exchange

if TYPE_CHECKING:
    from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig


def _even_head_size(c: "TransformerConfig") -> int:
    """Return the default head size: 0, which a rule reports, if the heads do not divide the hidden size."""
    size, rest = divmod(c.hidden_size, c.num_attention_heads)
    if c.multi_latent_attention:
        return max(size, 1)
    return 0 if rest else size


def latent_epsilon(c: "TransformerConfig") -> float:
    """Return the epsilon of latent attention's two norms."""
    return c.layernorm_epsilon if c.latent_layernorm_epsilon is None else c.latent_layernorm_epsilon


def window_of(c: "TransformerConfig", layer_number: int) -> tuple[int, int]:
    """Return how far back and ahead a layer sees. Layers count from 1, across the pipeline.

    As in Megatron, those of multi-token prediction begin the pattern again.
    """
    if c.window_size is None or not _has_window(c, (layer_number - 1) % c.num_layers + 1):
        return UNLIMITED, UNLIMITED
    return max(c.window_size[0], UNLIMITED), max(c.window_size[1], UNLIMITED)


def _has_window(c: "TransformerConfig", layer_number: int) -> bool:
    freq = c.window_attn_skip_freq
    if isinstance(freq, list):
        return bool(freq[layer_number - 1])
    return freq is None or layer_number % freq != 0


def _windowed_layers(c: "TransformerConfig") -> list[bool]:
    return [_has_window(c, number) for number in range(1, c.num_layers + 1)]


def watches_logits(c: "TransformerConfig") -> bool:
    return c.qk_clip or c.log_max_attention_logit


def _parse_window(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(-?\d+), *(-?\d+)", text.strip("'\"()[] "))
    if not match:
        raise ValueError("give two whole numbers, left and right, as in 4095,0")
    return int(match[1]), int(match[2])


def _heads(c: "TransformerConfig") -> Iterator[str]:
    heads, groups, tp = c.num_attention_heads, c.num_query_groups, c.tensor_model_parallel_size
    yield from indivisible("--num-attention-heads", heads, "--num-query-groups", groups)
    yield from indivisible("--num-attention-heads", heads, "--tensor-model-parallel-size", tp)
    if heads % tp == 0 and groups % tp and (tp % groups or 2 * groups * c.kv_channels % tp):
        yield (
            f"--num-query-groups {groups} must be a multiple or a divisor of --tensor-model-parallel-size "
            f"{tp} (and 2 x groups x --kv-channels a multiple of it); sizes that work: "
            f"{divisor_list(groups)}."
        )


def _head_size(c: "TransformerConfig") -> Iterator[str]:
    if not c.kv_channels:
        yield (
            f"--hidden-size {c.hidden_size} cannot be split over --num-attention-heads "
            f"{c.num_attention_heads}; give --kv-channels, or one of these head counts: "
            f"{divisor_list(c.hidden_size)}."
        )


def _window(c: "TransformerConfig") -> Iterator[str]:
    if c.window_size is not None and len(as_list(c.window_size)) != 2:
        yield f"--window-size {c.window_size} must be two numbers, left and right, as in 4095,0."


def _window_pattern(c: "TransformerConfig") -> Iterator[str]:
    freq = c.window_attn_skip_freq
    if isinstance(freq, list):
        yield from list_problems("--window-attn-skip-freq", freq, c.num_layers)
    elif freq is not None and (not isinstance(freq, int) or freq < 1):
        yield f"--window-attn-skip-freq {freq} must be a whole number of at least 1, or a list of 0 and 1."


def _yarn(c: "TransformerConfig") -> Iterator[str]:
    if c.beta_fast < c.beta_slow:
        yield f"--yarn-beta-fast {c.beta_fast} is below --yarn-beta-slow {c.beta_slow}; swap them."


def latent_attention(c: "MLATransformerConfig") -> Iterator[str]:
    if not c.multi_latent_attention:
        return
    conflicts = {
        f"--group-query-attention with --num-query-groups {c.num_query_groups}": (
            c.num_query_groups != c.num_attention_heads
        ),
        "--rotary-interleaved": c.rotary_interleaved,
        "--add-qkv-bias": c.add_qkv_bias,
        "--attention-output-gate": c.attention_output_gate,
        "--qk-layernorm-full-width": c.qk_layernorm_full_width,
    }
    for flag in (flag for flag, conflict in conflicts.items() if conflict):
        yield f"{flag} does not combine with --multi-latent-attention; drop one of them."
    if c.qk_pos_emb_head_dim % 2:
        yield f"--qk-pos-emb-head-dim {c.qk_pos_emb_head_dim} must be even, since channels rotate in pairs."


@dataclass(kw_only=True)
class AttentionSettings(Config):
    """Model: attention."""

    num_attention_heads: int = option(None, "Query heads.", role=Role.SHAPE, required=True, min=1, max=2**14)
    num_query_groups: int = option(
        None,
        "Key and value heads, with --group-query-attention.",
        role=Role.SHAPE,
        when=lambda c: c.group_query_attention,
        min=1,
        derive=lambda c: c.num_attention_heads,
    )
    kv_channels: int = option(
        None,
        "Head size. Default: hidden size / heads.",
        role=Role.SHAPE,
        when=lambda c: not c.multi_latent_attention,
        tolerated=True,
        min=1,
        max=2**16,
        derive=_even_head_size,
    )
    add_qkv_bias: bool = option(
        False,
        "Keep the QKV bias under --disable-bias-linear.",
        role=Role.SHAPE,
        when=lambda c: not c.add_bias_linear,
        tolerated=True,
    )
    qk_layernorm: bool = option(
        False,
        "Normalise each query and key head before the rotation; in latent attention, the latents.",
        role=Role.SHAPE,
        effect=lambda c: c.qk_layernorm and not c.qk_layernorm_full_width,
    )
    qk_layernorm_full_width: bool = option(
        False,
        "Normalise the queries, and the keys, over all their heads together, as OLMoE does.",
        role=Role.SHAPE,
    )
    attention_output_gate: bool = option(
        False,
        "Multiply the heads' output by the sigmoid of a gate that is projected like a query.",
        role=Role.SHAPE,
    )
    softmax_type: str = option(
        "vanilla",
        "Attention sinks: a logit for each head, learnable or fixed at 0, joins every softmax.",
        role=Role.SHAPE,
        choices=("vanilla", "off-by-one", "learnable"),
    )
    multi_latent_attention: bool = option(
        False, "DeepSeek's attention, which expands keys and values from a narrow latent.", role=Role.SHAPE
    )
    latent_layernorm_epsilon: float | None = option(
        None,
        "Epsilon of the two norms in latent attention. Default: --norm-epsilon.",
        role=Role.BEHAVIOUR,
        when=lambda c: c.multi_latent_attention and c.qk_layernorm,
        effect=latent_epsilon,
        flags=("--latent-norm-epsilon",),
        min=0,
    )
    window_size: tuple[int, int] | None = option(
        None,
        "left,right: how far back and ahead a token may look; -1 is no limit. Attention stays causal.",
        role=Role.BEHAVIOUR,
        min=-1,
        parse=_parse_window,
    )
    window_attn_skip_freq: int | list[int] | None = option(
        None,
        "N: every Nth layer has no window. Or a list such as [1,0]*12, where 1 is a layer with the window.",
        role=Role.BEHAVIOUR,
        when=lambda c: c.window_size is not None,
        effect=_windowed_layers,
        parse=parse_layer_freq,
    )
    rotary_scaling_factor: float = option(
        1.0,
        "YaRN: how many times longer the context is than the original.",
        role=Role.BEHAVIOUR,
        when=uses_yarn,
        above=0,
    )
    original_max_position_embeddings: int = option(
        4096,
        "YaRN: the original context.",
        role=Role.BEHAVIOUR,
        when=uses_yarn,
        flags=("--yarn-original-max-position-embeddings", "--original-max-position-embeddings"),
        min=1,
    )
    beta_fast: float = option(
        32.0,
        "YaRN: channels that turn this often in it keep their speed.",
        role=Role.BEHAVIOUR,
        when=uses_yarn,
        flags=("--yarn-beta-fast",),
        above=0,
    )
    beta_slow: float = option(
        1.0,
        "YaRN: channels that turn this seldom are fully slowed.",
        role=Role.BEHAVIOUR,
        when=uses_yarn,
        flags=("--yarn-beta-slow",),
        above=0,
    )
    yarn_correction_range_round_to_int: bool = option(
        True,
        "YaRN: do not round the ends of the blended range to whole pairs of channels.",
        role=Role.BEHAVIOUR,
        when=uses_yarn,
    )
    mscale: float = option(
        1.0, "YaRN: strength of the gain on rotated channels.", role=Role.BEHAVIOUR, when=uses_yarn, min=0
    )
    mscale_all_dim: float = option(
        0.0,
        "YaRN: strength of latent attention's gain on all channels.",
        role=Role.BEHAVIOUR,
        when=uses_yarn,
        min=0,
    )
    rotary_interleaved: bool = option(
        False, "Rotate channels 2i and 2i+1 together, not i and i + d/2.", role=Role.SHAPE, when=rotates
    )
    softmax_scale: float | None = None
    attention_dropout: float = option(
        0.1, "Dropout on attention weights.", role=Role.OBJECTIVE, min=0, below=1
    )
    qk_clip: bool = option(
        False,
        "After each step, shrink the query and key weights of heads whose logits passed the threshold.",
        role=Role.OBJECTIVE,
    )
    qk_clip_threshold: float = option(
        100.0,
        "The largest logit that --qk-clip allows.",
        role=Role.OBJECTIVE,
        when=lambda c: c.qk_clip,
        above=0,
    )
    qk_clip_alpha: float = option(
        0.5,
        "The queries' share of the shrinking, as an exponent. The keys take the rest.",
        role=Role.OBJECTIVE,
        when=lambda c: c.qk_clip,
        above=0,
        below=1,
    )
    log_max_attention_logit: bool = option(
        False, "Log each step's largest attention logit, as --qk-clip does.", role=Role.OPERATION
    )
    cp_comm_type: str | list[str] | None = option(
        "p2p",
        "How context-parallel ranks see each other's keys: p2p (a ring), a2a (they trade sequence for heads) "
        "or all_gather. Give one, or one for each layer.",
        role=Role.SPEED,
    )

    _rules = (_heads, _head_size, _window, _window_pattern, _yarn)
    _remarks: ClassVar[Sequence[Rule]] = (context_exchange.notes,)
