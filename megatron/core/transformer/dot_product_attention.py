"""Causal attention over this rank's heads and its part of the sequence."""

from typing import Any

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._base.sharding import Sharding, Split
from megatron.core._initialization import add_parameter
from megatron.core._kernels._attention_torch import QUERIES_PER_BLOCK
from megatron.core._kernels._attention_types import UNLIMITED, ScoreDropout, Settings, Visibility
from megatron.core._kernels._autograd import autocast_input
from megatron.core._kernels.attention import GPU_KERNELS, attention
from megatron.core._parallel import comm, context_parallel, transfers
from megatron.core._parallel.document_mask import DocumentMask
from megatron.core._parallel.packing import Boundaries
from megatron.core._step import microbatches
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import _kernel_cases
from megatron.core.transformer._costs import pieces
from megatron.core.transformer._costs.cost import (
    FLOPS,
    Cost,
    chain,
    counted,
    kernel,
    transfer,
)
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._noise import TokenNoise
from megatron.core.transformer._qk_clip import LargestLogits
from megatron.core.transformer._settings.attention import watches_logits, window_of
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["DotProductAttention"]


class DotProductAttention(MegatronModule):
    """`softmax_offset` has the learnable sinks of this rank's heads."""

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
        self.softmax_offset = None
        if config.softmax_type == "learnable":
            by_head = Split("tp", 0, comm.rank(self.pg_collection.tp), tp)
            sharding = Sharding((config.num_attention_heads,), (by_head,))
            self.softmax_offset = add_parameter(self, "softmax_offset", sharding, config.init_method, config)
        self.largest_logits = LargestLogits(config, self.pg_collection) if watches_logits(config) else None

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None) -> Tensor:
        """[s/CP, b, heads, d] to [s/CP, b, heads x d]. Keys and values are all-gathered over CP.

        `attention_mask` is [b or 1, 1, s/CP, s] and True where hidden. None is causal.
        """
        cp = self.pg_collection.cp
        boundaries = microbatches.current().boundaries
        if boundaries is not None:
            _check_boundaries(boundaries, query, key, attention_mask)
        elif comm.size(cp) > 1:
            boundaries = context_parallel.whole_rows(len(query), cp, query.device)
        if attention_mask is not None:
            _refuse_kernels_without_masks(self.config.attention_kernel)
            attention_mask = _checked_mask(attention_mask, query, len(query) * comm.size(cp))
        if boundaries is not None and comm.size(cp) > 1:
            wanted = boundaries.keys if attention_mask is None else boundaries.gathered
            key, value = (transfers.all_gather(x, cp).index_select(0, wanted) for x in (key, value))
        visibility = self._visibility(boundaries, attention_mask)
        dropout = None
        if self.training and self.config.attention_dropout > 0:
            dropout = self._dropout(query, key, boundaries, visibility)
        settings = Settings(self.softmax_scale, visibility, dropout, self.config.deterministic_mode)
        query = autocast_input(query)
        largest = None
        if self.largest_logits is not None and self.training and torch.is_grad_enabled():
            largest = self.largest_logits.so_far
        name = self.kernel.name_for(query)
        return attention(query, key, value, settings, name, self._sinks(query), largest).flatten(2)

    def _sinks(self, query: Tensor) -> Tensor | None:
        if self.config.softmax_type == "off-by-one":
            return query.new_zeros(query.shape[2])
        return self.softmax_offset

    def _visibility(self, boundaries: Boundaries | None, mask: Tensor | None) -> Visibility:
        left, right = self.window
        if mask is None:
            return Visibility(left, spans=None if boundaries is None else boundaries.spans)
        return Visibility(
            left, right, hidden=mask, own_keys=None if boundaries is None else boundaries.positions
        )

    def _dropout(
        self, query: Tensor, key: Tensor, boundaries: Boundaries | None, visibility: Visibility
    ) -> ScoreDropout:
        """A key counts from the start of its packed sequence, and a query from the start of the row."""
        key_positions = torch.arange(len(key), device=key.device)
        query_positions = key_positions[: len(query)]
        if boundaries is not None:
            query_positions = boundaries.positions
            if visibility.spans is not None:
                key_positions = boundaries.key_places
        first_sample = self._noise.first_sample(query.shape[1])
        assert not isinstance(microbatches.current().first_sample, Tensor), (
            "A CUDA graph would repeat its masks."
        )
        return ScoreDropout(
            self.config.attention_dropout,
            self._noise.key,
            first_sample=first_sample,
            first_head=comm.rank(self.pg_collection.tp) * query.shape[2],
            context_rank=comm.rank(self.pg_collection.cp),
            query_positions=query_positions,
            key_positions=key_positions,
        )

    @property
    def planned_kind(self) -> object:
        """What tells its cost from that of the same module in another layer."""
        return self.window

    def planned_cost(self, s: Scenario) -> Cost:
        """State it without the inputs and the output, which the caller counts."""
        key_size, value_size = s.config.heads.key_size, s.config.heads.value_size
        heads, groups = s.config.num_attention_heads // s.tp, max(s.config.heads.groups // s.tp, 1)
        left, _ = self.window
        reach = s.seq_length if left < 0 else min(s.seq_length, 2 * (left + 1))
        flops_per_key = s.tokens * heads * (key_size + value_size)
        of_a_token = groups * (key_size + value_size) * s.width
        own_keys = s.micro_batch_size * s.keys_in_a_row * of_a_token
        queries, output = (s.tokens * heads * size * s.width for size in (key_size, value_size))

        kept = 4 * s.tokens * heads
        passing = 2 * output + queries + own_keys
        if _lays_rows_end_to_end(s):
            kept += output
        if s.cp > 1 or _lays_rows_end_to_end(s):
            kept += own_keys
            passing += own_keys
        if _is_flash(s):
            # Backward sums the queries' gradient in fp32, and has the keys' for each query head.
            passing += 2 * queries + (own_keys * heads // groups if groups < heads else 0)
        elif _is_in_blocks(s, left):  # Backward has four tensors of scores.
            passing += 16 * s.micro_batch_size * heads * QUERIES_PER_BLOCK * s.keys_in_a_row
        elif _repeats_keys(s, left):
            kept += own_keys * heads // groups
        if s.config.softmax_type == "learnable":  # Their gradient takes a product in fp32.
            passing += 4 * s.tokens * heads * value_size
        sent = pieces.gather(s, "cp", s.tokens * s.cp * of_a_token)
        cost = chain(sent, kernel(kept, passing, flops_per_key * reach))
        if watches_logits(s.config) and not s.has_cpp:
            cost = chain(cost, transfer({FLOPS: flops_per_key * reach}))
        return counted(cost, flops_per_key * s.seq_length)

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


def keeps_given_keys(s: Scenario, layer_number: int) -> bool:
    """Say whether backward keeps the caller's keys and values, and no copy of them."""
    left, _ = window_of(s.config, layer_number)
    return s.cp == 1 and not _lays_rows_end_to_end(s) and not _repeats_keys(s, left)


def _is_flash(s: Scenario) -> bool:
    return not s.is_cpu and s.width == 2 and s.config.attention_kernel != "torch"


def _lays_rows_end_to_end(s: Scenario) -> bool:
    return _is_flash(s) and s.has_documents and s.micro_batch_size > 1


def _is_in_blocks(s: Scenario, left: int) -> bool:
    is_plain = not s.has_documents and left == UNLIMITED and s.cp == 1 and s.config.softmax_type == "vanilla"
    return not s.is_cpu and not _is_flash(s) and not is_plain


def _repeats_keys(s: Scenario, left: int) -> bool:
    """Torch's memory-efficient kernel has no grouped heads."""
    is_grouped = max(s.config.heads.groups // s.tp, 1) < s.config.num_attention_heads // s.tp
    return is_grouped and not s.is_cpu and not _is_flash(s) and not _is_in_blocks(s, left)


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
