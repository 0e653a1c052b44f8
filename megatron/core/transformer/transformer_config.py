"""The model's settings. Field names and defaults are Megatron's."""

import copy
import functools
from dataclasses import dataclass
from math import sqrt
from typing import Any, ClassVar, NamedTuple, Self

import torch

from megatron.core._base.options import option, with_default
from megatron.core._base.roles import Role
from megatron.core._initialization import InitMethod
from megatron.core._kernels.backends import BACKENDS
from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.transformer._features import has_capacity, is_latent, linear_layers, moe_layers
from megatron.core.transformer._settings import layer_rules
from megatron.core.transformer._settings.attention import AttentionSettings, latent_attention
from megatron.core.transformer._settings.dispatch import DispatchSettings
from megatron.core.transformer._settings.hints import Hints
from megatron.core.transformer._settings.linear_attention import LinearAttentionSettings
from megatron.core.transformer._settings.moe import MoESettings
from megatron.core.transformer._settings.mup import MupSettings
from megatron.core.transformer._settings.sizes import SizeSettings
from megatron.core.utils import init_method_normal, scaled_init_method_normal

__all__ = ["MLATransformerConfig", "TransformerConfig"]


def _kernel(operation: str, *names: str) -> Any:
    return option("auto", f"Back end of {operation}.", role=Role.SPEED, choices=("auto", *names, "torch"))


class _Heads(NamedTuple):
    """What a kind of attention gives to the kernels of attention, RoPE and the norms."""

    description: str
    groups: int
    key_size: int
    value_size: int
    rotated_keys: int
    rotated_size: int
    interleaved: bool
    norm_widths: tuple[int, ...]
    are_expanded: bool = False
    """Whether attention keeps much more than its inputs, so that computing it again saves memory."""


def _linear_share(c: "TransformerConfig") -> str:
    layers = sum(linear_layers(c))
    return f"; Gated DeltaNet in {layers} of the layers" if layers else ""


@dataclass(kw_only=True)
class TransformerConfig(
    Hints,
    DispatchSettings,
    MoESettings,
    LinearAttentionSettings,
    AttentionSettings,
    MupSettings,
    SizeSettings,
    ModelParallelConfig,
):
    """Model: norms, initial weights, kernels, placement and recomputation.

    Describes a transformer's layers, and how they are split over ranks. It checks all fields when made.
    """

    normalization: str = option(
        "LayerNorm", "Kind of norm.", role=Role.SHAPE, choices=("LayerNorm", "RMSNorm")
    )
    layernorm_epsilon: float = option(
        1e-5, "Epsilon of every norm.", role=Role.BEHAVIOUR, flags=("--norm-epsilon",), min=0
    )
    layernorm_zero_centered_gamma: bool = option(
        False,
        "A norm's gain is 1 + its weight, which starts at 0.",
        role=Role.SHAPE,
        flags=("--apply-layernorm-1p",),
    )
    mtp_num_layers: int | None = option(
        None, "Further tokens to predict, with a layer for each.", role=Role.SHAPE, min=0, max=64
    )
    mtp_loss_scaling_factor: float = option(
        0.1,
        "Weight of the mean loss of those tokens.",
        role=Role.OBJECTIVE,
        when=lambda c: c.mtp_num_layers,
        min=0,
    )
    hidden_dropout: float = option(
        0.1, "Dropout on embeddings and on each residual branch.", role=Role.OBJECTIVE, min=0, below=1
    )
    fp32_residual_connection: bool = option(False, "Keep the residual stream in fp32.", role=Role.PRECISION)
    disable_bf16_reduced_precision_matmul: bool = False
    """With `bf16`, have cuBLAS add partial sums in fp32. As in Megatron, it holds for the whole process."""

    init_method_std: float = option(
        0.02, "Standard deviation of the initial weights.", role=Role.START, min=0
    )
    embedding_init_method_std: float | None = option(
        None, "The same for embeddings, if different.", role=Role.START, min=0
    )
    init_method: InitMethod = None  # type: ignore[assignment]
    output_layer_init_method: InitMethod = None  # type: ignore[assignment]
    """For the projections that write to the residual stream. Default: std / sqrt(2 x layers)."""
    embedding_init_method: InitMethod = None  # type: ignore[assignment]

    moe_kernel: str = option(
        "auto",
        "Back end of the experts. auto takes the first that proves right on this GPU.",
        role=Role.SPEED,
        choices=BACKENDS,
    )
    router_kernel: str = _kernel("the router, Sinkhorn and the all-to-all dispatcher", "triton")
    attention_kernel: str = _kernel("attention", "flash_attn_3", "cudnn", "flash_attn_2", "flash", "cpp")
    linear_attention_kernel: str = _kernel("Gated DeltaNet", "fla")
    norm_kernel: str = _kernel("the norms", "triton", "cpp", "apex")
    rope_kernel: str = _kernel("rotary positions", "triton", "cpp")
    activation_kernel: str = _kernel("the activation of dense MLPs and shared experts", "triton")
    dropout_kernel: str = _kernel("hidden dropout", "triton", "cpp")
    loss_kernel: str = _kernel("the loss", "triton", "cpp")

    num_layers_in_first_pipeline_stage: int | None = option(
        None,
        "Layers on the first pipeline rank.",
        role=Role.PLACEMENT,
        flags=("--decoder-first-pipeline-num-layers",),
        min=0,
    )
    num_layers_in_last_pipeline_stage: int | None = option(
        None,
        "Layers on the last pipeline rank.",
        role=Role.PLACEMENT,
        flags=("--decoder-last-pipeline-num-layers",),
        min=0,
    )
    account_for_embedding_in_pipeline_split: bool = option(
        False, "Count the embedding as a layer when splitting.", role=Role.PLACEMENT
    )
    account_for_loss_in_pipeline_split: bool = option(
        False, "Count the loss as a layer when splitting.", role=Role.PLACEMENT
    )
    recompute_granularity: str | None = option(
        None,
        "Recompute whole layers, or --recompute-modules, in backward.",
        role=Role.RECOMPUTATION,
        choices=("full", "selective"),
    )
    recompute_method: str | None = option(
        None,
        "Recompute all layers in runs of N, or only each stage's first N.",
        role=Role.RECOMPUTATION,
        choices=("uniform", "block"),
    )
    recompute_num_layers: int | None = option(
        None, "The N of --recompute-method.", role=Role.RECOMPUTATION, min=1
    )
    recompute_modules: list[str] | None = option(
        None,
        "What selective recomputation covers. Default: core_attn.",
        role=Role.RECOMPUTATION,
        choices=(
            "core_attn",
            "layernorm",
            "mlp",
            "moe",
            "shared_experts",
            "moe_act",
            "mla_up_proj",
            "gdn_norm_out",
        ),
    )

    fp8: str | None = option(
        None,
        "Multiply in FP8, with Transformer Engine. hybrid uses e5m2 for gradients.",
        role=Role.PRECISION,
        flags=("--fp8-format",),
        choices=("e4m3", "hybrid"),
    )
    fp8_recipe: str = option(
        "delayed",
        "How FP8 values are scaled.",
        role=Role.PRECISION,
        when=lambda c: c.fp8,
        tolerated=True,
        choices=("delayed", "tensorwise", "blockwise", "mxfp8", "custom"),
    )
    fp8_margin: int = option(
        0,
        "Delayed scaling: powers of two of headroom.",
        role=Role.PRECISION,
        when=lambda c: c.fp8,
        tolerated=True,
    )
    fp8_amax_history_len: int = option(
        1,
        "Delayed scaling: passes whose peaks are remembered.",
        role=Role.PRECISION,
        when=lambda c: c.fp8,
        tolerated=True,
        min=1,
    )
    fp8_amax_compute_algo: str = option(
        "most_recent",
        "Delayed scaling: the peak that sets the scale.",
        role=Role.PRECISION,
        when=lambda c: c.fp8,
        tolerated=True,
        choices=("most_recent", "max"),
    )
    _padded_vocabulary: tuple[int, int] | None = None
    """From the trainer: its padded size and its tokenizer's, since Megatron gives a model only the first."""

    moe_per_layer_logging: bool = False
    """Only the trainer's log reads it."""
    # Megatron's scripts pass these on to the layer specs, which refuse the switches.
    qk_l2_norm: ClassVar[bool] = False
    use_kitchen: ClassVar[bool] = False
    use_kitchen_attention: ClassVar[bool] = False
    kitchen_attention_backend: ClassVar[str] = "sdpa"

    _rules = (
        *ModelParallelConfig._rules,
        *AttentionSettings._rules,
        *LinearAttentionSettings._rules,
        *layer_rules.RULES,
        *MoESettings._rules,
        *Hints._rules,
    )  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self.fp8 = self.fp8 or None
        hidden, heads = self.hidden_size, self.num_attention_heads
        if self.kv_channels is None and hidden and heads and hidden > heads > 0 and hidden % heads:
            self.kv_channels = hidden // heads  # As in Megatron, only the command line refuses this.
        super().__post_init__()
        if self.bf16 and self.disable_bf16_reduced_precision_matmul:
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        self.num_moe_experts = self.num_moe_experts or None
        self.mtp_num_layers = self.mtp_num_layers or None
        if not has_capacity(self):
            self.moe_expert_capacity_factor = None
        if self.window_size is not None:
            self.window_size = self.window_size[0], self.window_size[1]
        if self.embedding_init_method is None:
            std = self.embedding_init_method_std
            usual = self.init_method or init_method_normal(self.init_method_std)
            self.embedding_init_method = usual if std is None else init_method_normal(std)
        hidden_std = self.init_method_std / sqrt(self.mup_width_mult)
        if self.init_method is None:
            self.init_method = init_method_normal(hidden_std)
        if self.output_layer_init_method is None:
            self.output_layer_init_method = scaled_init_method_normal(hidden_std, self.num_layers)

    @property
    def moe_layer_pattern(self) -> list[bool]:
        """Say of each layer whether it is an MoE layer."""
        return moe_layers(self)

    def with_plain_rms_norms(self) -> Self:
        """Give a copy for a norm that does not follow the model's kind."""
        plain = copy.copy(self)
        plain.normalization, plain.layernorm_zero_centered_gamma = "RMSNorm", False
        return plain

    @property
    def heads(self) -> _Heads:
        groups, size = self.num_query_groups, self.kv_channels
        norm_widths: tuple[int, ...] = ()
        if self.qk_layernorm_full_width:
            norm_widths = self.num_attention_heads * size, groups * size
        elif self.qk_layernorm:
            norm_widths = (size,)
        return _Heads(
            description=f"{groups} for keys and values{_linear_share(self)}",
            groups=groups,
            key_size=size,
            value_size=size,
            rotated_keys=groups,
            rotated_size=size,
            interleaved=self.rotary_interleaved,
            norm_widths=norm_widths,
            are_expanded=any(linear_layers(self)),
        )


def _with_the_older_keyword(cls: Any) -> Any:
    """Take `max_position_embeddings` as Megatron-Core 0.12 did, and as mbridge gives it: for YaRN's original.

    It is no field, since the flag of that name means something else and would be copied into one.
    """
    of_the_fields = cls.__init__

    @functools.wraps(of_the_fields)
    def initialize(self: Any, *, max_position_embeddings: int | None = None, **fields: Any) -> None:
        if max_position_embeddings is not None:
            fields.setdefault("original_max_position_embeddings", max_position_embeddings)
        of_the_fields(self, **fields)

    cls.__init__ = initialize
    return cls


@_with_the_older_keyword
@dataclass(kw_only=True)
class MLATransformerConfig(TransformerConfig):
    """Multi-latent attention.

    Extends `TransformerConfig` with the sizes of DeepSeek's multi-latent attention.
    """

    multi_latent_attention: bool = with_default(TransformerConfig, "multi_latent_attention", True)
    normalization: str = with_default(TransformerConfig, "normalization", "RMSNorm")
    rotary_scaling_factor: float = with_default(TransformerConfig, "rotary_scaling_factor", 40.0)

    q_lora_rank: int | None = option(
        512,
        "Width of the queries' latent. Unset: project directly.",
        role=Role.SHAPE,
        when=is_latent,
        min=1,
        max=2**18,
    )
    kv_lora_rank: int = option(
        512, "Width of the latent of keys and values.", role=Role.SHAPE, when=is_latent, min=1, max=2**18
    )
    qk_head_dim: int = option(
        128, "Unrotated channels of a query or key head.", role=Role.SHAPE, when=is_latent, min=1, max=2**16
    )
    qk_pos_emb_head_dim: int = option(
        64, "Rotated channels of a query or key head.", role=Role.SHAPE, when=is_latent, min=2, max=2**16
    )
    v_head_dim: int = option(
        128, "Channels of a value head.", role=Role.SHAPE, when=is_latent, min=1, max=2**16
    )
    rope_type: str = option(
        "yarn", "Latent attention's rotation.", role=Role.BEHAVIOUR, when=is_latent, choices=("rope", "yarn")
    )
    rotary_base: float = 10000
    rotary_percent: float = 1.0

    _rules = (*TransformerConfig._rules, latent_attention)

    @property
    def heads(self) -> _Heads:
        if not self.multi_latent_attention:
            return super().heads
        latents = tuple(rank for rank in (self.q_lora_rank, self.kv_lora_rank) if rank)
        return _Heads(
            description=f"latent attention{_linear_share(self)}",
            groups=self.num_attention_heads,
            key_size=self.qk_head_dim + self.qk_pos_emb_head_dim,
            value_size=self.v_head_dim,
            rotated_keys=1,
            rotated_size=self.qk_pos_emb_head_dim,
            interleaved=True,
            norm_widths=latents if self.qk_layernorm else (),
            are_expanded=True,
        )
