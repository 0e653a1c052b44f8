"""Gated DeltaNet, the linear attention of Qwen3-Next, split by heads over tensor and context parallelism."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.core._base.errors import UserError
from megatron.core._base.sharded_module import ShardedModule
from megatron.core._initialization import add_parameter
from megatron.core._kernels.causal_conv import causal_conv_silu
from megatron.core._kernels.delta_rule import delta_rule
from megatron.core._parallel import comm
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm import _costs, _documents
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.tensor_parallel.layers import split_over
from megatron.core.transformer import (
    MegatronModule,
    TransformerConfig,
    _head_exchange,
    _kernel_cases,
    build_module,
)
from megatron.core.transformer._costs.cost import Cost
from megatron.core.transformer._costs.miniature import at_least
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._features import has_linear_attention
from megatron.core.transformer._norm import HeadRMSNorm
from megatron.core.transformer._recompute import selectively
from megatron.core.transformer.enums import AttnMaskType

__all__ = ["GatedDeltaNet", "GatedDeltaNetSubmodules"]


@dataclass
class GatedDeltaNetSubmodules:
    """Names the classes or specs from which a `GatedDeltaNet` builds its parts."""

    in_proj: Any = ColumnParallelLinear
    out_norm: Any = HeadRMSNorm
    out_proj: Any = RowParallelLinear


class _ConvolutionWeight(ShardedModule):
    """Holds a weight that is shaped and initialised like that of a depthwise `nn.Conv1d`."""

    def __init__(self, config: TransformerConfig, segments: tuple[int, ...], tp: comm.Group) -> None:
        super().__init__()
        taps = config.linear_conv_kernel_dim
        uniform = partial(nn.init.uniform_, a=-(taps**-0.5), b=taps**-0.5)
        sharding = split_over(tp, (sum(segments), 1, taps), 0, segments)
        self.weight = add_parameter(self, "weight", sharding, uniform, config, "conv1d")


def _log_of_uniform_rates(tensor: Tensor) -> Tensor:
    return tensor.uniform_(1, 16).log_()


class GatedDeltaNet(MegatronModule):
    """Mixes a sequence through a recurrent state of fixed size, in place of attention.

    The rows of `in_proj` are all q, k, v, z, b and a, and the channels of `conv1d` all q, k and v.

    A tensor-parallel rank holds its heads of each, in the same order.
    """

    is_linear_attention = True
    gathers_its_sequence = True
    parts_that_see_own_heads = ("out_norm",)

    def __init__(
        self,
        config: TransformerConfig,
        submodules: GatedDeltaNetSubmodules | None = None,
        layer_number: int = 1,
        pg_collection: ProcessGroupCollection | None = None,
        attn_mask_type: AttnMaskType = AttnMaskType.causal,
    ) -> None:
        super().__init__(config, pg_collection)
        if attn_mask_type not in (AttnMaskType.causal, AttnMaskType.arbitrary):
            raise UserError(f"{attn_mask_type} is not supported; use arbitrary and pass an attention_mask.")
        if not has_linear_attention(config):
            raise UserError("GatedDeltaNet needs a config with experimental_attention_variant='gdn'.")
        self._require_groups(tp="tensor_model_parallel_size", cp="context_parallel_size")
        parts = submodules or GatedDeltaNetSubmodules()
        tp, cp = self.pg_collection.tp, self.pg_collection.cp
        self.layer_number = layer_number
        heads, head_size = config.linear_num_value_heads, config.linear_value_head_dim
        keys, values = config.linear_num_key_heads * config.linear_key_head_dim, heads * head_size
        segments = keys, keys, values, values, heads, heads
        self._widths = [width // comm.size(tp) for width in segments]

        linear = {"config": config, "bias": False, "tp_group": tp}
        self.in_proj = build_module(
            parts.in_proj,
            config.hidden_size,
            sum(segments),
            init_method=config.init_method,
            stride=segments,
            **linear,
        )
        self.conv1d = _ConvolutionWeight(config, segments[:3], tp)
        by_head = split_over(tp, (heads,), 0)
        self.dt_bias = add_parameter(self, "dt_bias", by_head, 1.0, config)
        self.A_log = add_parameter(self, "A_log", by_head, _log_of_uniform_rates, config)
        self.out_norm = build_module(
            parts.out_norm, config=config, hidden_size=head_size, eps=config.layernorm_epsilon
        )
        self.out_proj = build_module(
            parts.out_proj,
            values,
            config.hidden_size,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            skip_bias_add=True,
            **linear,
        )
        request = _kernel_cases.linear_attention(config, comm.size(tp), comm.size(cp))
        self.kernel = _kernel_cases.choose(config, request)

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, *, rotary_pos_emb: Any = None
    ) -> tuple[Tensor, Tensor | None]:
        """Turn [s, b, h] into the same, and no bias. The recurrence knows the order, so nothing rotates."""
        projected, _ = self.in_proj(hidden_states)
        places = _documents.places(attention_mask, projected, self.pg_collection.cp)
        qkv, z, b, a = projected.split([sum(self._widths[:3]), *self._widths[3:]], dim=-1)
        mixed = selectively(self.config, "core_attn", self._mix_across_ranks, qkv, b, a, places)
        return self.out_proj(selectively(self.config, "gdn_norm_out", self._gated_norm, mixed, z))

    def _mix_across_ranks(self, qkv: Tensor, b: Tensor, a: Tensor, places: Tensor | None) -> Tensor:
        """Each context-parallel rank mixes the whole sequence, for a share of the heads."""
        cp = self.pg_collection.cp
        if comm.size(cp) == 1:
            return self._mix(qkv, b, a, places)
        traded = _head_exchange.to_heads([*qkv.split(self._widths[:3], dim=-1), b, a], cp)
        qkv, b, a = traded.split([x.shape[-1] // comm.size(cp) for x in (qkv, b, a)], dim=-1)
        return _head_exchange.to_sequence(self._mix(qkv, b, a, places), cp)

    def _mix(self, qkv: Tensor, b: Tensor, a: Tensor, places: Tensor | None) -> Tensor:
        """Turn whole sequences [s, b, width] into [s, b, value heads, d]."""
        config, cp = self.config, self.pg_collection.cp
        taps = _head_exchange.own_heads(self.conv1d.weight.squeeze(1), self._widths[:3], cp)
        widths = [width // comm.size(cp) for width in self._widths[:3]]
        q, k, v = causal_conv_silu(qkv, taps, places).split(widths, dim=-1)
        q, k = (x.unflatten(-1, (-1, config.linear_key_head_dim)) for x in (q, k))
        v = v.unflatten(-1, (-1, config.linear_value_head_dim))

        wide = torch.promote_types(a.dtype, torch.float32)
        log_rate, bias = (_head_exchange.own_heads(x, [len(x)], cp) for x in (self.A_log, self.dt_bias))
        log_decay = -log_rate.to(wide).exp() * F.softplus(a.to(wide) + bias)
        return delta_rule(q, k, v, log_decay, b, places, self.kernel.name_for(q))

    def _gated_norm(self, mixed: Tensor, z: Tensor) -> Tensor:
        return self.out_norm(mixed).flatten(2) * F.silu(z)

    def planned_cost(self, s: Scenario) -> Cost:
        return _costs.of_gated_delta_net(s)

    @staticmethod
    def miniature_settings(c: TransformerConfig) -> dict[str, Any]:
        key_heads = at_least(2, c.tensor_model_parallel_size * c.context_parallel_size)
        return {
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": key_heads * min(c.linear_num_value_heads // c.linear_num_key_heads, 2),
            "linear_key_head_dim": 6,
            "linear_value_head_dim": 4,
        }
