"""The settings of Gated DeltaNet, and their rules."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megatron.core._base.divisors import divisor_list, indivisible
from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role
from megatron.core.transformer._features import has_linear_attention, linear_layers
from megatron.core.transformer._layer_pattern import list_problems, parse_layer_freq

if TYPE_CHECKING:
    from megatron.core.transformer.transformer_config import TransformerConfig


def _size(default: int, help: str, most: int) -> Any:
    return option(default, help, role=Role.SHAPE, when=has_linear_attention, min=1, max=most)


def _pattern(c: "TransformerConfig") -> Iterator[str]:
    if not has_linear_attention(c):
        return
    freq = c.linear_attention_freq
    if freq is None:
        yield (
            f"--experimental-attention-variant {c.experimental_attention_variant} needs "
            "--linear-attention-freq; with 4, every fourth layer keeps full attention."
        )
    elif isinstance(freq, int):
        if freq < 1:
            yield f"--linear-attention-freq {freq} is out of range; it must be at least 1."
    else:
        yield from list_problems("--linear-attention-freq", freq, c.num_layers)


def _heads(c: "TransformerConfig") -> Iterator[str]:
    if not has_linear_attention(c):
        return
    heads, tp, cp = c.linear_num_key_heads, c.tensor_model_parallel_size, c.context_parallel_size
    yield from indivisible(
        "--linear-num-value-heads", c.linear_num_value_heads, "--linear-num-key-heads", heads
    )
    if heads % (tp * cp):
        yield (
            f"--linear-num-key-heads {heads} cannot be split over --tensor-model-parallel-size {tp} x "
            f"--context-parallel-size {cp}; products that work: {divisor_list(heads)}."
        )


@dataclass(kw_only=True)
class LinearAttentionSettings(Config):
    """Model: linear attention."""

    experimental_attention_variant: str | None = option(
        None,
        "Gated DeltaNet, by either name, in the layers that --linear-attention-freq says.",
        role=Role.SHAPE,
        effect=has_linear_attention,
        choices=("gated_delta_net", "gdn"),
    )
    linear_attention_freq: int | list[int] | None = option(
        None,
        "N: every Nth layer keeps full attention. Or a list such as ([1]*3+[0])*12, in which 1 is linear.",
        role=Role.SHAPE,
        when=has_linear_attention,
        effect=linear_layers,
        parse=parse_layer_freq,
    )
    linear_conv_kernel_dim: int = _size(4, "Tokens that its convolution spans.", most=256)
    linear_key_head_dim: int = _size(128, "Channels of its query and key heads.", most=2**12)
    linear_value_head_dim: int = _size(128, "Channels of its value heads.", most=2**12)
    linear_num_key_heads: int = _size(16, "Its query and key heads.", most=2**14)
    linear_num_value_heads: int = _size(32, "Its value heads; neighbours share a key head.", most=2**14)

    _rules = (_pattern, _heads)
