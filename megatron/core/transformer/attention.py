"""Self-attention with grouped queries, split by heads over the tensor-parallel group."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._base.sharding import declare_matrices
from megatron.core._kernels.rope import rotate
from megatron.core._parallel import comm, transfers
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import _kernel_cases
from megatron.core.transformer._core_checks import require_capable_core
from megatron.core.transformer._costs import pieces
from megatron.core.transformer._costs.attention import keeps_given_keys, keeps_given_queries
from megatron.core.transformer._costs.cost import Cost, chain, cost_of, kernel, transfer
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._features import rotates
from megatron.core.transformer._norm import FullWidthNorm
from megatron.core.transformer._recompute import is_recomputed, selectively
from megatron.core.transformer._rotary import Rotation
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["SelfAttention", "SelfAttentionSubmodules"]


@dataclass
class SelfAttentionSubmodules:
    """Names the classes or specs from which a `SelfAttention` builds its parts."""

    linear_qkv: Any = None
    core_attention: Any = None
    linear_proj: Any = None
    q_layernorm: Any = None
    k_layernorm: Any = None


class SelfAttention(MegatronModule):
    """Projects hidden states to queries, keys and values, attends, and projects the result back.

    The rows of `linear_qkv` go by query group: its queries, their gates if any, its key, its value.
    """

    parts_that_see_own_heads = "q_layernorm", "k_layernorm", "core_attention"

    def __init__(
        self,
        config: TransformerConfig,
        submodules: SelfAttentionSubmodules,
        layer_number: int,
        attn_mask_type: AttnMaskType = AttnMaskType.causal,
        pg_collection: ProcessGroupCollection | None = None,
    ) -> None:
        super().__init__(config, pg_collection)
        if config.multi_latent_attention:
            raise UserError("The config has multi_latent_attention=True; give the layer spec the same.")
        self.layer_number = layer_number
        heads, groups, head_size = config.num_attention_heads, config.num_query_groups, config.kv_channels
        rows_of_a_group = tuple(count * head_size for count in _heads_of_a_group(config) if count)
        self.linear_qkv = build_module(
            submodules.linear_qkv,
            config.hidden_size,
            groups * sum(rows_of_a_group),
            config=config,
            init_method=config.init_method,
            bias=config.add_bias_linear or config.add_qkv_bias,
            tp_group=self.pg_collection.tp,
        )
        declare_matrices(self.linear_qkv, rows_of_a_group)
        self.q_layernorm = self._build_head_norm(submodules.q_layernorm, heads)
        self.k_layernorm = self._build_head_norm(submodules.k_layernorm, groups)
        self.rope_kernel = _kernel_cases.choose(
            config, _kernel_cases.rope(config, comm.size(self.pg_collection.tp))
        )
        self.core_attention = build_module(
            submodules.core_attention,
            config=config,
            layer_number=layer_number,
            attn_mask_type=attn_mask_type,
            attention_type="self",
            pg_collection=self.pg_collection,
        )
        self.linear_proj = output_projection(self, submodules.linear_proj, head_size)
        require_capable_core(self)

    def _build_head_norm(self, spec: Any, heads: int) -> Any:
        config = self.config
        if config.qk_layernorm_full_width:
            return FullWidthNorm(config, heads, self.pg_collection.tp)
        return build_module(
            spec or IdentityOp, config=config, hidden_size=config.kv_channels, eps=config.layernorm_epsilon
        )

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        *,
        rotary_pos_emb: Tensor | Rotation | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Turn [s, b, h] into the same, and return the bias that is still to be added."""
        if self.config.attention_output_gate:
            query, key, value, gate = self.get_query_key_value_tensors(hidden_states, output_gate=True)
        else:
            query, key, value = self.get_query_key_value_tensors(hidden_states)
        if rotary_pos_emb is not None:
            angles, gain = Rotation(rotary_pos_emb) if isinstance(rotary_pos_emb, Tensor) else rotary_pos_emb
            interleaved, kernel = self.config.rotary_interleaved, self.rope_kernel.name_for(query)
            query, key = (rotate(x, angles, interleaved, gain, kernel) for x in (query, key))
        context = selectively(
            self.config, "core_attn", self.core_attention, query, key, value, attention_mask
        )
        if self.config.attention_output_gate:
            context = context * gate.sigmoid().flatten(2)
        return self.linear_proj(context)

    def get_query_key_value_tensors(
        self, hidden_states: Tensor, output_gate: bool = False
    ) -> tuple[Tensor, ...]:
        """Return this rank's heads, each [s, b, heads, d]. With `output_gate`, the gates come fourth."""
        config, tp = self.config, self.pg_collection.tp
        if output_gate != config.attention_output_gate:
            raise UserError(
                f"get_query_key_value_tensors got output_gate={output_gate}, against the config. With "
                "--attention-output-gate, ask for the gates, and multiply the heads' output by their sigmoid."
            )
        counts = _heads_of_a_group(config)
        sharers = comm.size(tp) // config.num_query_groups
        mixed, _ = self.linear_qkv(hidden_states)
        if sharers > 1:  # More ranks than groups: several share a group, and divide its queries.
            groups = transfers.all_gather(mixed, tp, dim=-1).chunk(config.num_query_groups, dim=-1)
            mixed = groups[comm.rank(tp) // sharers]
        query, gate, key, value = mixed.unflatten(-1, (-1, sum(counts), config.kv_channels)).split(counts, 3)
        if sharers > 1:
            query, gate = (x.tensor_split(sharers, dim=3)[comm.rank(tp) % sharers] for x in (query, gate))
        heads = self.q_layernorm(query.flatten(2, 3)), self.k_layernorm(key.squeeze(3)), value.squeeze(3)
        return (*heads, gate.flatten(2, 3)) if output_gate else heads

    def row_factors(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield QK-clip's factor for each row of a weight. A group's heads share a key, and so a factor."""
        config = self.config
        if not config.qk_clip:
            return
        logits, weight = self.core_attention.largest_logits, self.linear_qkv.weight
        shrinkage, alpha = logits.shrinkage(config.num_query_groups), config.qk_clip_alpha
        one = torch.ones_like(shrinkage)
        queries, gates, key, value = (count * config.kv_channels for count in _heads_of_a_group(config))
        runs = (shrinkage**alpha, queries), (one, gates), (shrinkage ** (1 - alpha), key), (one, value)
        yield weight, logits.own_rows(weight, runs)

    def planned_cost(self, s: Scenario) -> Cost:
        c, unit = s.config, s.tokens * s.width
        heads, groups = c.num_attention_heads // s.tp, max(c.num_query_groups // s.tp, 1)
        queries, keys = heads * c.kv_channels, groups * c.kv_channels
        whole = c.num_query_groups * sum(_heads_of_a_group(c)) * c.kv_channels
        projection, mixed = pieces.column(s, c.hidden_size, whole / s.tp), whole / s.tp
        if s.tp > c.num_query_groups:
            projection, mixed = chain(projection, pieces.gather(s, "tp", unit * whole)), whole
        is_normed, is_rotated = c.qk_layernorm or c.qk_layernorm_full_width, rotates(c)
        norms = _cost_of_head_norms(s, queries + keys).beside(unit * mixed) if is_normed else Cost()
        core, keeps_keys = cost_of(self.core_attention, s), keeps_given_keys(s, self.layer_number)
        keeps_queries = keeps_given_queries(s, self.layer_number)
        if is_recomputed(c, "core_attn"):
            core, keeps_queries, keeps_keys = core.recomputed(0), True, True

        # Queries and keys are copies once they are normed or rotated. A view keeps all of the projection.
        copies_keys = is_normed or is_rotated
        copies_queries = copies_keys or heads > groups > 1
        kept = queries if copies_queries and keeps_queries else 0.0
        if copies_keys and keeps_keys:
            kept += keys
        if keeps_keys or (keeps_queries and not copies_queries):
            kept += mixed
        rotated = queries + keys if is_rotated else 0
        turning = kernel(unit * kept, unit * rotated, calls=16 if is_rotated else 0)
        gating = Cost()
        if c.attention_output_gate:
            gating = kernel(2 * unit * queries, 3 * unit * queries, calls=3)
        return chain(projection, norms, turning, core, gating, pieces.row(s, queries))


def _heads_of_a_group(config: TransformerConfig) -> list[int]:
    """Count its queries, gates, keys and values."""
    queries = config.num_attention_heads // config.num_query_groups
    return [queries, queries if config.attention_output_gate else 0, 1, 1]


def _cost_of_head_norms(s: Scenario, channels: int) -> Cost:
    if not s.config.qk_layernorm_full_width or s.tp == 1:
        return pieces.norm(s, s.tokens * channels)
    moments = 2 if s.config.normalization == "LayerNorm" else 1
    means = pieces.summed(s, "tp", 2 * s.tokens * 4 * moments)
    return chain(transfer(means, means), kernel(8 * s.tokens * channels, 16 * s.tokens * channels))


def output_projection(attention: MegatronModule, spec: Any, head_size: int) -> Any:
    config = attention.config
    return build_module(
        spec,
        config.num_attention_heads * head_size,
        config.hidden_size,
        config=config,
        init_method=config.output_layer_init_method,
        bias=config.add_bias_linear,
        input_is_parallel=True,
        skip_bias_add=True,
        tp_group=attention.pg_collection.tp,
    )
