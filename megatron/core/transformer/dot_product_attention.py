"""Causal attention over this rank's heads and its part of the sequence."""

import warnings
from typing import Any

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._base.sharding import Sharding, Split
from megatron.core._initialization import add_parameter
from megatron.core._kernels._attention_types import ScoreDropout, Settings, Visibility
from megatron.core._kernels._autograd import autocast_input
from megatron.core._kernels.attention import GPU_KERNELS, attention
from megatron.core._kernels.ring_attention import ring_attention
from megatron.core._parallel import comm, context_parallel, transfers
from megatron.core._parallel.document_mask import DocumentMask
from megatron.core._parallel.packing import Boundaries
from megatron.core._step import microbatches
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import _head_exchange, _kernel_cases
from megatron.core.transformer._costs import attention as attention_costs
from megatron.core.transformer._costs.cost import Cost
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._noise import TokenNoise
from megatron.core.transformer._qk_clip import LargestLogits
from megatron.core.transformer._settings.attention import watches_logits, window_of
from megatron.core.transformer._settings.context_exchange import ALL_GATHER, ALL_TO_ALL, exchange_of
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["DotProductAttention"]


class DotProductAttention(MegatronModule):
    """Computes causal softmax attention from queries, keys and values, across context-parallel ranks.

    `softmax_offset` has the learnable sinks of this rank's heads.
    """

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType = AttnMaskType.causal,
        attention_type: str = "self",
        pg_collection: ProcessGroupCollection | None = None,
        softmax_scale: float | None = None,
    ) -> None:
        super().__init__(config, pg_collection)
        if attn_mask_type not in (AttnMaskType.causal, AttnMaskType.arbitrary):
            raise UserError(f"{attn_mask_type} is not supported; use arbitrary and pass an attention_mask.")
        self.layer_number = layer_number
        usual_scale = config.attention_scale(config.kv_channels)
        self.softmax_scale = softmax_scale or config.softmax_scale or usual_scale
        self._noise = TokenNoise("attention_dropout", self.pg_collection, sequence_parallel=False)
        tp, cp = comm.size(self.pg_collection.tp), comm.size(self.pg_collection.cp)
        self.kernel = _kernel_cases.choose(config, _kernel_cases.attention(config, tp, cp, layer_number))
        self.window = window_of(config, layer_number)
        self.cp_comm_type = exchange_of(config, layer_number)
        self.softmax_offset = None
        if config.softmax_type == "learnable":
            by_head = Split("tp", 0, comm.rank(self.pg_collection.tp), tp)
            sharding = Sharding((config.num_attention_heads,), (by_head,))
            self.softmax_offset = add_parameter(self, "softmax_offset", sharding, config.init_method, config)
        self.largest_logits = LargestLogits(config, self.pg_collection) if watches_logits(config) else None
        self.is_awaited = False
        """Until `forward` first runs, if a user's code might pass it over, and with it sinks and QK-clip."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Turn [s/CP, b, heads, d] into [s/CP, b, heads x d]. `cp_comm_type` says how the ranks' tokens meet.

        `attention_mask` is [b or 1, 1, s/CP, s] and True where hidden. None is causal.
        """
        if self.is_awaited:
            self.is_awaited = False
        cp = self.pg_collection.cp
        boundaries = microbatches.current().boundaries
        if boundaries is not None:
            _check_boundaries(boundaries, query, key, attention_mask)
        elif comm.size(cp) > 1:
            boundaries = context_parallel.whole_rows(len(query), cp, query.device)
            _check_boundaries(boundaries, query, key, mask=None)
        if attention_mask is not None:
            _refuse_kernels_without_masks(self.config.attention_kernel)
            attention_mask = _checked_mask(attention_mask, query, len(query) * comm.size(cp))
        query = autocast_input(query)
        if boundaries is None or comm.size(cp) == 1:
            output = self._attend(query, key, value, boundaries, attention_mask)
        elif attention_mask is not None or self.cp_comm_type == ALL_GATHER:
            output = self._attend_to_gathered(query, key, value, boundaries, attention_mask)
        else:
            trades_heads = self.cp_comm_type == ALL_TO_ALL and key.shape[2] % comm.size(cp) == 0
            attend = self._attend_by_heads if trades_heads else self._attend_round_a_ring
            if torch.compiler.is_compiling():  # Both plan their work on the host.
                attend = torch.compiler.disable(attend)
            output = attend(query, key, value, boundaries)
        return output.flatten(2)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        boundaries: Boundaries | None,
        mask: Tensor | None,
        sharers: comm.Group = None,
    ) -> Tensor:
        """Attend to keys that are all here. The `sharers` each have a share of this module's heads."""
        visibility, dropout = self._visibility(boundaries, mask), None
        if self._drops:
            key_positions = torch.arange(len(key), device=key.device)
            query_positions = key_positions[: len(query)] if boundaries is None else boundaries.positions
            if boundaries is not None and visibility.spans is not None:
                key_positions = boundaries.key_places
            dropout = self._dropout(query, query_positions, key_positions, sharers)
        settings = Settings(self.softmax_scale, visibility, dropout, self.config.deterministic_mode)
        sinks, largest = self._sinks(query, sharers), self._largest(sharers)
        return attention(query, key, value, settings, self.kernel.name_for(query), sinks, largest)

    def _attend_to_gathered(
        self, query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, mask: Tensor | None
    ) -> Tensor:
        if self.cp_comm_type != ALL_GATHER and comm.rank(self.pg_collection.tp_dp_cp) == 0:
            warnings.warn(
                f"--cp-comm-type {self.cp_comm_type} takes no attention_mask, so each rank gathers all keys "
                "and values. Pass None for causal attention.",
                stacklevel=1,
            )
        wanted = boundaries.keys if mask is None else boundaries.gathered
        key, value = (
            transfers.all_gather(x, self.pg_collection.cp).index_select(0, wanted) for x in (key, value)
        )
        return self._attend(query, key, value, boundaries, mask)

    def _attend_by_heads(self, query: Tensor, key: Tensor, value: Tensor, own: Boundaries) -> Tensor:
        """Each context-parallel rank attends over the whole sequence, for a share of the heads."""
        cp, heads = self.pg_collection.cp, (query, autocast_input(key), autocast_input(value))
        traded = _head_exchange.to_heads([x.flatten(2) for x in heads], cp)
        shares = traded.split([x.shape[2] * x.shape[3] // comm.size(cp) for x in heads], dim=-1)
        query, key, value = (
            share.unflatten(-1, (-1, x.shape[3])) for share, x in zip(shares, heads, strict=True)
        )
        output = self._attend(query, key, value, own.rows.unsplit, None, sharers=cp)
        return _head_exchange.to_sequence(output, cp)

    def _attend_round_a_ring(self, query: Tensor, key: Tensor, value: Tensor, own: Boundaries) -> Tensor:
        dropout = self._dropout(query, own.positions, own.rows.places_by_rank) if self._drops else None
        left, _ = self.window
        settings = Settings(self.softmax_scale, Visibility(left), dropout, self.config.deterministic_mode)
        name, sinks, largest = self.kernel.name_for(query), self._sinks(query), self._largest()
        return ring_attention(
            query, key, value, settings, name, sinks, largest, own.rows, self.pg_collection.cp
        )

    def _sinks(self, query: Tensor, sharers: comm.Group = None) -> Tensor | None:
        if self.config.softmax_type == "off-by-one":
            return query.new_zeros(query.shape[2])
        if self.softmax_offset is None:
            return None
        return _head_exchange.own_heads(self.softmax_offset, [len(self.softmax_offset)], sharers)

    def _largest(self, sharers: comm.Group = None) -> Tensor | None:
        if self.largest_logits is None or not self.training or not torch.is_grad_enabled():
            return None
        so_far = self.largest_logits.so_far
        return so_far if sharers is None else so_far.chunk(comm.size(sharers))[comm.rank(sharers)]

    def _visibility(self, boundaries: Boundaries | None, mask: Tensor | None) -> Visibility:
        left, right = self.window
        if mask is None:
            return Visibility(left, spans=None if boundaries is None else boundaries.spans)
        return Visibility(
            left, right, hidden=mask, own_keys=None if boundaries is None else boundaries.positions
        )

    @property
    def _drops(self) -> bool:
        return self.training and self.config.attention_dropout > 0

    def _dropout(
        self, query: Tensor, query_positions: Tensor, key_positions: Tensor, sharers: comm.Group = None
    ) -> ScoreDropout:
        """A key counts from the start of its packed sequence, and a query from the start of the row."""
        first_sample = self._noise.first_sample(query.shape[1])
        assert not isinstance(microbatches.current().first_sample, Tensor), (
            "A CUDA graph would repeat its masks."
        )
        earlier_shares = comm.rank(self.pg_collection.tp) * comm.size(sharers) + comm.rank(sharers)
        return ScoreDropout(
            self.config.attention_dropout,
            self._noise.key,
            first_sample=first_sample,
            first_head=earlier_shares * query.shape[2],
            context_rank=comm.rank(self.pg_collection.cp),
            query_positions=query_positions,
            key_positions=key_positions,
        )

    @property
    def planned_kind(self) -> object:
        """Return what tells its cost from that of the same module in another layer."""
        return self.window, self.cp_comm_type

    def planned_cost(self, s: Scenario) -> Cost:
        """State the cost without the inputs and the output, which the caller counts."""
        return attention_costs.of_core(s, self.layer_number)

    @staticmethod
    def miniature_settings(c: TransformerConfig) -> dict[str, Any]:
        """Keep both kinds of layer, and lower the threshold to the logits of a tiny new model."""
        small: dict[str, Any] = {}
        if c.window_size:
            small["window_size"] = tuple(min(reach, 5) for reach in c.window_size)
        if isinstance(c.window_attn_skip_freq, int):
            small["window_attn_skip_freq"] = min(c.window_attn_skip_freq, max(c.num_layers, 2))
        if c.qk_clip:
            small["qk_clip_threshold"] = min(c.qk_clip_threshold, 1e-3)
        return small


def _check_boundaries(boundaries: Boundaries, query: Tensor, key: Tensor, mask: Tensor | None) -> None:
    if mask is not None:
        raise UserError("Packed sequences are causal; pass attention_mask=None with packed_seq_params.")
    if len(query) != len(boundaries.positions) or len(key) != len(query):
        raise UserError(
            f"Attention got {len(query)} queries and {len(key)} keys, but the micro-batch's sequences have "
            f"{len(boundaries.positions)} tokens on this rank; give it one of each for every token."
        )


def _refuse_kernels_without_masks(asked: str) -> None:
    if asked in GPU_KERNELS:
        raise UserError(
            f"--attention-kernel {asked} takes no attention_mask. Pass None for causal attention, or use "
            "--attention-kernel auto."
        )


def _checked_mask(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    queries, rows = query.shape[:2]
    if mask.dtype != torch.bool or mask.shape[2:] != (queries, keys) or len(mask) not in (1, rows):
        raise UserError(
            f"attention_mask is {mask.dtype} {list(mask.shape)}; give None for "
            f"causal, or bool [b or 1, 1, {queries}, {keys}] with True where hidden."
        )
    return mask.dense() if isinstance(mask, DocumentMask) else mask
