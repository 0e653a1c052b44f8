"""DeepSeek's attention, whose queries, keys and values are expanded from narrow latents."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._base.sharded_module import ShardedModule
from megatron.core._base.sharding import Sharding
from megatron.core._initialization import add_parameter
from megatron.core._kernels.linear import linear
from megatron.core._kernels.rope import rotate
from megatron.core._parallel import comm, context_parallel, transfers
from megatron.core._step import microbatches
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import _kernel_cases, _rotary
from megatron.core.transformer._core_checks import require_capable_core
from megatron.core.transformer._costs import pieces
from megatron.core.transformer._costs.attention import keeps_given_keys, keeps_given_queries
from megatron.core.transformer._costs.cost import Cost, chain, cost_of, counted, kernel
from megatron.core.transformer._costs.miniature import at_least
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._recompute import selectively
from megatron.core.transformer._settings.attention import latent_epsilon
from megatron.core.transformer.attention import output_projection
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.transformer_config import MLATransformerConfig

__all__ = ["MLASelfAttention", "MLASelfAttentionSubmodules"]


class _DownProjection(ShardedModule):
    """Projects to a latent, whole on every TP rank: it is too narrow for a split to pay."""

    def __init__(self, input_size: int, output_size: int, *, config: MLATransformerConfig, **_: Any) -> None:
        super().__init__()
        partial_over = ("tp",) if config.sequence_parallel else ()
        sharding = Sharding((output_size, input_size), partial_over=partial_over)
        self.weight = add_parameter(self, "weight", sharding, config.init_method, config, "down_projection")

    def forward(self, input_: Tensor) -> tuple[Tensor, None]:
        return linear(input_, self.weight, None), None


@dataclass(kw_only=True)
class MLASelfAttentionSubmodules:
    """Names the classes or specs from which an `MLASelfAttention` builds its parts."""

    linear_q_proj: Any = ColumnParallelLinear
    linear_q_down_proj: Any = _DownProjection
    linear_q_up_proj: Any = ColumnParallelLinear
    linear_kv_down_proj: Any = _DownProjection
    linear_kv_up_proj: Any = ColumnParallelLinear
    core_attention: Any = DotProductAttention
    linear_proj: Any = RowParallelLinear
    q_layernorm: Any = None
    kv_layernorm: Any = None


class MLASelfAttention(MegatronModule):
    """Computes DeepSeek's attention, whose queries, keys and values are expanded from narrow latents.

    A query or key head is its unrotated channels, then its rotated ones, which all key heads share.

    As in Megatron, the rotation is the config's, not the model's.
    """

    config: MLATransformerConfig
    parts_that_see_own_heads = ("core_attention",)

    def __init__(
        self,
        config: MLATransformerConfig,
        submodules: MLASelfAttentionSubmodules,
        layer_number: int,
        attn_mask_type: AttnMaskType = AttnMaskType.causal,
        pg_collection: ProcessGroupCollection | None = None,
    ) -> None:
        super().__init__(config, pg_collection)
        if not isinstance(config, MLATransformerConfig) or not config.multi_latent_attention:
            raise UserError(
                "Multi-latent attention needs its sizes; use an MLATransformerConfig, "
                "or give --multi-latent-attention."
            )
        self.layer_number = layer_number
        self._build_projections(submodules)
        self._frequencies = _rotary.frequencies(
            config.qk_pos_emb_head_dim, config.rotary_percent, config.rotary_base
        )
        self._gain = 1.0
        if config.rope_type == "yarn":
            self._frequencies, self._gain = _rotary.yarn(self._frequencies, config.rotary_base, config)
        sharpening = _rotary.yarn_gain(config.rotary_scaling_factor, config.mscale_all_dim) ** 2
        key_size = config.qk_head_dim + config.qk_pos_emb_head_dim
        self.rope_kernel = _kernel_cases.choose(
            config, _kernel_cases.rope(config, comm.size(self.pg_collection.tp))
        )
        self.core_attention = build_module(
            submodules.core_attention,
            config=config,
            layer_number=layer_number,
            attn_mask_type=attn_mask_type,
            attention_type="self",
            softmax_scale=config.softmax_scale or sharpening * config.attention_scale(key_size),
            pg_collection=self.pg_collection,
        )
        self.linear_proj = output_projection(self, submodules.linear_proj, config.v_head_dim)
        require_capable_core(self)

    def _build_projections(self, parts: MLASelfAttentionSubmodules) -> None:
        config, tp = self.config, self.pg_collection.tp

        def projection(spec: Any, *sizes: int) -> Any:
            return build_module(
                spec, *sizes, config=config, init_method=config.init_method, bias=False, tp_group=tp
            )

        def norm(spec: Any, width: int) -> Any:
            return build_module(
                spec or IdentityOp, config=config, hidden_size=width, eps=latent_epsilon(config)
            )

        hidden, heads, rotated = config.hidden_size, config.num_attention_heads, config.qk_pos_emb_head_dim
        q_width = heads * (config.qk_head_dim + rotated)
        kv_width = heads * (config.qk_head_dim + config.v_head_dim)
        if config.q_lora_rank is None:
            self.linear_q_proj = projection(parts.linear_q_proj, hidden, q_width)
        else:
            self.linear_q_down_proj = projection(parts.linear_q_down_proj, hidden, config.q_lora_rank)
            self.q_layernorm = norm(parts.q_layernorm, config.q_lora_rank)
            self.linear_q_up_proj = projection(parts.linear_q_up_proj, config.q_lora_rank, q_width)
        self.linear_kv_down_proj = projection(
            parts.linear_kv_down_proj, hidden, config.kv_lora_rank + rotated
        )
        self.kv_layernorm = norm(parts.kv_layernorm, config.kv_lora_rank)
        self.linear_kv_up_proj = projection(parts.linear_kv_up_proj, config.kv_lora_rank, kv_width)

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None, *, rotary_pos_emb: None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Turn [s, b, h] into the same, and return the bias that is still to be added."""
        config = self.config
        q_latent = hidden_states
        if config.q_lora_rank is not None:
            q_latent = self.q_layernorm(self.linear_q_down_proj(hidden_states)[0])
        compressed, _ = self.linear_kv_down_proj(hidden_states)
        kv_latent, shared_key = compressed.split([config.kv_lora_rank, config.qk_pos_emb_head_dim], dim=-1)
        # The expanded heads are saved by the attention, so dropping either means recomputing both.
        inputs = q_latent, self.kv_layernorm(kv_latent), shared_key, attention_mask
        self._frequencies = self._frequencies.to(hidden_states.device)
        return self.linear_proj(selectively(config, ("core_attn", "mla_up_proj"), self._attend, *inputs))

    def _attend(self, q_latent: Tensor, kv_latent: Tensor, shared_key: Tensor, mask: Tensor | None) -> Tensor:
        config, plain = self.config, self.config.qk_head_dim
        query, q_rotary = _heads(self._expand_queries(q_latent)[0], [plain, config.qk_pos_emb_head_dim])
        key, value = _heads(self.linear_kv_up_proj(kv_latent)[0], [plain, config.v_head_dim])
        to_all_heads = transfers.all_gather if config.sequence_parallel else transfers.share
        k_rotary = to_all_heads(shared_key, self.pg_collection.tp)[:, :, None]
        angles, kernel = self._angles(query), self.rope_kernel.name_for(query)
        q_rotary, k_rotary = (rotate(x, angles, True, self._gain, kernel) for x in (q_rotary, k_rotary))
        query = torch.cat([query, q_rotary], dim=-1)
        key = torch.cat([key, k_rotary.expand_as(q_rotary)], dim=-1)
        return self.core_attention(query, key, value, mask)

    @property
    def _expand_queries(self) -> Any:
        return self.linear_q_proj if self.config.q_lora_rank is None else self.linear_q_up_proj

    def _angles(self, x: Tensor) -> Tensor:
        positions = context_parallel.positions(
            len(x), self.pg_collection.cp, None, microbatches.current().boundaries, x.device, restart=True
        )
        return _rotary.angles(positions, self._frequencies, interleaved=True)

    def row_factors(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield QK-clip's factor for each row of a weight. All heads share the rotated key, so it stays."""
        c = self.config
        if not c.qk_clip:
            return
        logits = self.core_attention.largest_logits
        shrinkage, alpha = logits.shrinkage(c.num_attention_heads), c.qk_clip_alpha
        of_queries = (shrinkage**alpha, c.qk_head_dim), (shrinkage, c.qk_pos_emb_head_dim)
        of_keys = (shrinkage ** (1 - alpha), c.qk_head_dim), (torch.ones_like(shrinkage), c.v_head_dim)
        for linear_layer, runs in (self._expand_queries, of_queries), (self.linear_kv_up_proj, of_keys):
            yield linear_layer.weight, logits.own_rows(linear_layer.weight, runs)

    def planned_cost(self, s: Scenario) -> Cost:
        c, unit = self.config, s.tokens * s.width
        heads, key_size = c.num_attention_heads // s.tp, c.qk_head_dim + c.qk_pos_emb_head_dim
        q_rank, compressed = c.q_lora_rank or 0, c.kv_lora_rank + c.qk_pos_emb_head_dim
        down = pieces.linear(s, s.own_tokens, c.hidden_size, q_rank + compressed)
        normed = s.own_tokens * (q_rank + c.kv_lora_rank)
        norms = counted(pieces.norm(s, normed) if c.qk_layernorm else Cost(), 2 * normed)
        expanded = heads * (c.qk_head_dim + c.v_head_dim)
        kept = heads * key_size if keeps_given_queries(s, self.layer_number) else 0
        if keeps_given_keys(s, self.layer_number):
            kept += heads * key_size + expanded
        attend = chain(
            pieces.column(s, q_rank or c.hidden_size, heads * key_size, keeps_input=bool(q_rank)),
            pieces.column(s, c.kv_lora_rank, expanded),
            pieces.enter_tp(s, unit * c.qk_pos_emb_head_dim),
            kernel(unit * kept, unit * heads * key_size, calls=24),
            cost_of(self.core_attention, s),
        )
        latents = s.own_tokens * s.width * (q_rank + compressed)
        attend = pieces.selectively(s, ("core_attn", "mla_up_proj"), attend, latents)
        return chain(down, norms, attend, pieces.row(s, heads * c.v_head_dim))

    @staticmethod
    def miniature_settings(c: MLATransformerConfig) -> dict[str, Any]:
        tp = c.tensor_model_parallel_size
        return {
            "q_lora_rank": at_least(12, tp) if c.q_lora_rank else None,
            "kv_lora_rank": at_least(8, tp),
            "qk_head_dim": 8,
            "qk_pos_emb_head_dim": 4,
            "v_head_dim": 6,
        }


def _heads(x: Tensor, parts: list[int]) -> tuple[Tensor, ...]:
    """Cut [s, b, heads x sum(parts)] into one [s, b, heads, part] for each part."""
    return x.unflatten(-1, (-1, sum(parts))).split(parts, dim=-1)
