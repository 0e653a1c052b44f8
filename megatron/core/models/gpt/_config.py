"""One config for a whole GPT model: the layers' settings, and the positions, tying and vocabulary."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor

from megatron.core._base.errors import ConfigError
from megatron.core._base.options import defaults, option, options, with_default
from megatron.core._base.roles import OF_THE_SPLIT, Role
from megatron.core._kernels.activation import quick_gelu, squared_relu
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer._features import as_list, has_capacity, is_latent, rotates

POSITION_EMBEDDINGS = ("learned_absolute", "rope", "yarn", "none")
ACTIVATION_FLAGS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "quick_geglu": quick_gelu,
    "squared_relu": squared_relu,
}
"""The function that each switch chooses in place of GELU."""


def is_gated(c: Any) -> bool:
    """Say whether the flags choose a gated activation."""
    return c.swiglu or c.quick_geglu


def _chosen_activations(c: Any) -> list[str]:
    return [name for name in ACTIVATION_FLAGS if getattr(c, name)]


def ffn_width(c: "GPTConfig") -> int:
    """Return the default MLP width. With SwiGLU alone, as in Megatron, 2/3 keeps the parameter count."""
    return max(8 * c.hidden_size // 3 // 64 * 64, 64) if c.swiglu else 4 * c.hidden_size


def _check_activation(c: "GPTConfig") -> Iterator[str]:
    flags = [f"--{name.replace('_', '-')}" for name in _chosen_activations(c)]
    if len(flags) > 1:
        yield f"{' and '.join(flags)} exclude each other; keep one."


def _check_positions(c: "GPTConfig") -> Iterator[str]:
    kind = c.position_embedding_type
    if not c.add_position_embedding and kind == "learned_absolute":
        yield "--no-position-embedding is only an old companion of rope; use --position-embedding-type none."
    if rotates(c) and not is_latent(c) and c.kv_channels:
        width = int(c.kv_channels * c.rotary_percent)
        if width % 2 or not width:
            yield (
                f"--rotary-percent {c.rotary_percent} of a head of {c.kv_channels} is {width} channels; "
                "change it or --kv-channels so that an even number rotate."
            )


def scaling_problem(has_own_scaling: bool, llama3_scaling: bool, interpolation: float | None) -> str | None:
    """Say why the rotary scalings clash, if they do. YaRN and latent attention have their own."""
    if has_own_scaling and (llama3_scaling or interpolation):
        return (
            "--use-rope-scaling and --rotary-seq-len-interpolation-factor combine with neither YaRN nor "
            "--multi-latent-attention; use --rotary-scaling-factor."
        )
    return None


def _check_scaling(c: "GPTConfig") -> Iterator[str]:
    has_own_scaling = is_latent(c) or c.position_embedding_type == "yarn"
    if problem := scaling_problem(has_own_scaling, c.use_rope_scaling, c.rotary_seq_len_interpolation_factor):
        yield problem


def _check_groups(c: "GPTConfig") -> Iterator[str]:
    if c.group_query_attention and is_latent(c):
        yield "--group-query-attention and --multi-latent-attention exclude each other; keep one."


def _check_spec(c: "GPTConfig") -> Iterator[str]:
    if c.spec is not None and len(c.spec) != 2:
        yield f"--spec {' '.join(c.spec)}: give a module and a name in it, as in --spec my_layers my_spec."


@dataclass(kw_only=True)
class GPTConfig(MLATransformerConfig):
    """Model: activation, positions, vocabulary and parts of your own.

    `from_flags` makes one. Its defaults are those of Megatron's command line.
    """

    multi_latent_attention: bool = with_default(MLATransformerConfig, "multi_latent_attention", False)
    normalization: str = with_default(MLATransformerConfig, "normalization", "LayerNorm")
    rotary_scaling_factor: float = with_default(MLATransformerConfig, "rotary_scaling_factor", 1.0)
    q_lora_rank: int | None = with_default(MLATransformerConfig, "q_lora_rank", None)
    kv_lora_rank: int = with_default(MLATransformerConfig, "kv_lora_rank", 32)
    ffn_hidden_size: int = with_default(MLATransformerConfig, "ffn_hidden_size", None, derive=ffn_width)
    glu_linear_offset: float = with_default(MLATransformerConfig, "glu_linear_offset", 0.0, when=is_gated)
    activation_func_clamp_value: float | None = with_default(
        MLATransformerConfig, "activation_func_clamp_value", None, when=is_gated
    )

    spec: list[str] | None = option(
        None,
        "MODULE NAME of the layers' spec, or of a function of the config that returns one. "
        "Modules are found in the working folder too.",
        role=Role.BEHAVIOUR,
        names_code=True,
    )
    swiglu: bool = option(False, "SiLU-gated MLPs, instead of GELU.", role=Role.SHAPE)
    quick_geglu: bool = option(False, "MLPs gated by x sigmoid(1.702 x), instead of GELU.", role=Role.SHAPE)
    squared_relu: bool = option(False, "Squared ReLU, instead of GELU.", role=Role.SHAPE)
    bias_gelu_fusion: bool = option(
        True,
        "With linear biases, the exact GELU instead of its tanh form.",
        role=Role.BEHAVIOUR,
        when=lambda c: c.add_bias_linear and not _chosen_activations(c),
        tolerated=True,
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

    max_position_embeddings: int = option(
        None,
        "Longest sequence of the model.",
        role=Role.SHAPE,
        when=lambda c: c.position_embedding_type == "learned_absolute",
        tolerated=True,
        required=True,
        min=1,
        max=2**30,
    )
    position_embedding_type: str = option(
        "learned_absolute", "How positions are encoded.", role=Role.BEHAVIOUR, choices=POSITION_EMBEDDINGS
    )
    use_rotary_position_embeddings: bool = option(
        False, "Old spelling of --position-embedding-type rope.", role=Role.SPELLING
    )
    add_position_embedding: bool = option(
        True, "Old companion of rope.", role=Role.SPELLING, flags=("--no-position-embedding",)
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

    make_vocab_size_divisible_by: int = option(
        128,
        "Pad the embedding to a multiple of this x TP. Padding never enters the softmax.",
        role=Role.SPEED,
        min=1,
        max=2**20,
    )
    padded_vocab_size: int | None = option(
        None, "Rows of the embedding, instead of the padding rule.", role=Role.SPEED, min=1, max=2**31
    )

    _rules = (
        *MLATransformerConfig._rules,
        _check_activation,
        _check_positions,
        _check_scaling,
        _check_groups,
        _check_spec,
    )

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any], vocab_size: int | None = None) -> Self:
        """Make the config that `flags`, by field name, describe. Those of other groups are passed over."""
        own = {field.name: flags.get(field.name, field.default) for field, _ in options(cls)}
        c = SimpleNamespace(**own)
        spell_out(c)
        chosen = _chosen_activations(c)
        return cls(
            **vars(c),
            activation_func=ACTIVATION_FLAGS[chosen[0]] if chosen else F.gelu,
            gated_linear_unit=is_gated(c),
            bias_activation_fusion=c.bias_gelu_fusion,
            params_dtype=flags.get("params_dtype", cls.params_dtype),
        ).with_vocabulary(vocab_size)

    @classmethod
    def around(cls, config: TransformerConfig, seq_length: int) -> Self:
        """Make a config with the same layers as any other, such as one of a user's own."""
        shared = {field.name for field in dataclasses.fields(cls)} & vars(config).keys()
        settings = {name: getattr(config, name) for name in shared}
        settings.setdefault("max_position_embeddings", seq_length)
        return cls(**settings)

    def flags(self) -> dict[str, Any]:
        """Give the value of each of its flags, by field name."""
        return {field.name: getattr(self, field.name) for field, _ in options(GPTConfig)}

    def with_vocabulary(self, tokens: int | None) -> Self:
        """Pad a vocabulary of this many tokens for the layout. Returns this config, changed."""
        self._padded_vocabulary = None if tokens is None else (self._rows_for(tokens), tokens)
        return self

    @property
    def embedding_rows(self) -> int:
        assert self._padded_vocabulary, "The config was made without a vocabulary."
        return self._padded_vocabulary[0]

    @property
    def vocab_size(self) -> int:
        assert self._padded_vocabulary, "The config was made without a vocabulary."
        return self._padded_vocabulary[1]

    def for_one_rank(self) -> Self:
        """Give the same model, whole, in 16 or 32 bits and with no kernel named."""
        plain = defaults(OF_THE_SPLIT | {Role.SPEED}, GPTConfig)
        plain["cp_comm_type"] = self.cp_comm_type  # The planner tells layers apart by it.
        plain["moe_enable_routing_replay"] = False  # Its routers would join those of the running model.
        return dataclasses.replace(self, **plain, fp8=None).with_vocabulary(self.vocab_size)

    def _rows_for(self, tokens: int) -> int:
        tp, given = self.tensor_model_parallel_size, self.padded_vocab_size
        multiple = self.make_vocab_size_divisible_by * tp
        padded = -(-tokens // multiple) * multiple
        if given is not None and (given < tokens or given % tp):
            problem = (
                f"--padded-vocab-size {given} must hold the tokenizer's {tokens} tokens and be a multiple of "
                f"--tensor-model-parallel-size {tp}; {padded} works."
            )
            raise ConfigError([problem])
        return given or padded


def has_own_code(c: Any) -> bool:
    """Say whether the flags name a part of the user's own, which may read any of them."""
    return bool(c.spec or (c.num_moe_experts and c.moe_router_class))


def spell_out(c: Any) -> None:
    """Give the model's flags one spelling each, in place. It runs before the checks, on any values."""
    c.num_moe_experts = c.num_moe_experts or None
    c.mtp_num_layers = c.mtp_num_layers or None
    if not has_capacity(c):
        c.moe_expert_capacity_factor = None
    if not c.group_query_attention:
        c.num_query_groups = None
    elif c.num_query_groups is None:
        c.num_query_groups = 1
    if c.tensor_model_parallel_size == 1:
        c.sequence_parallel = False
    if c.rotary_seq_len_interpolation_factor == 1:
        c.rotary_seq_len_interpolation_factor = None
    if c.use_rotary_position_embeddings:
        c.position_embedding_type = "rope"
    if len(kinds := as_list(c.moe_router_load_balancing_type)) == 1:
        c.moe_router_load_balancing_type = kinds[0]
    if len(coefficients := as_list(c.moe_aux_loss_coeff)) == 1:
        c.moe_aux_loss_coeff = coefficients[0]
    if c.spec == ["local"]:  # Megatron's name for the usual layers.
        c.spec = None
