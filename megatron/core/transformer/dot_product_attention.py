"""Causal attention over this rank's heads and its part of the sequence."""

from typing import Any

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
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
    Cost,
    chain,
    counted,
    kernel,
)
from megatron.core.transformer._costs.scenario import Scenario
from megatron.core.transformer._noise import TokenNoise
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["DotProductAttention"]


class DotProductAttention(MegatronModule):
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
        self.softmax_scale = softmax_scale or config.softmax_scale or config.kv_channels**-0.5
        self._noise = TokenNoise("attention_dropout", self.pg_collection, sequence_parallel=False)
        tp, cp = comm.size(self.pg_collection.tp), comm.size(self.pg_collection.cp)
        self.kernel = _kernel_cases.choose(config, _kernel_cases.attention(config, tp, cp))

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
        return attention(query, key, value, settings, self.kernel.name_for(query)).flatten(2)

    def _visibility(self, boundaries: Boundaries | None, mask: Tensor | None) -> Visibility:
        left, right = (max(reach, UNLIMITED) for reach in self.config.window_size or (UNLIMITED, UNLIMITED))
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

    def planned_cost(self, s: Scenario) -> Cost:
        """State it without the inputs and the output, which the caller counts."""
        key_size, value_size = s.config.heads.key_size, s.config.heads.value_size
        heads, groups = s.config.num_attention_heads // s.tp, max(s.config.heads.groups // s.tp, 1)
        left = _left_reach(s.config)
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
        if _is_flash(
            s
        ):  # Backward sums the queries' gradient in fp32, and has the keys' for each query head.
            passing += 2 * queries + (own_keys * heads // groups if groups < heads else 0)
        elif _is_in_blocks(s):  # Backward has four tensors of scores.
            passing += 16 * s.micro_batch_size * heads * QUERIES_PER_BLOCK * s.keys_in_a_row
        elif _repeats_keys(s):
            kept += own_keys * heads // groups
        sent = pieces.gather(s, "cp", s.tokens * s.cp * of_a_token)
        return counted(
            chain(sent, kernel(kept, passing, flops_per_key * reach)), flops_per_key * s.seq_length
        )

    @staticmethod
    def miniature_settings(c: TransformerConfig) -> dict[str, Any]:
        return {"window_size": tuple(min(reach, 5) for reach in c.window_size)} if c.window_size else {}


def keeps_given_keys(s: Scenario) -> bool:
    """Say whether backward keeps the caller's keys and values, and no copy of them."""
    return s.cp == 1 and not _lays_rows_end_to_end(s) and not _repeats_keys(s)


def _left_reach(config: TransformerConfig) -> int:
    return config.window_size[0] if config.window_size else UNLIMITED


def _is_flash(s: Scenario) -> bool:
    return not s.is_cpu and s.width == 2 and s.config.attention_kernel != "torch"


def _lays_rows_end_to_end(s: Scenario) -> bool:
    return _is_flash(s) and s.has_documents and s.micro_batch_size > 1


def _is_in_blocks(s: Scenario) -> bool:
    is_plain = not s.has_documents and _left_reach(s.config) < 0 and s.cp == 1
    return not s.is_cpu and not _is_flash(s) and not is_plain


def _repeats_keys(s: Scenario) -> bool:
    """Torch's memory-efficient kernel has no grouped heads."""
    is_grouped = max(s.config.heads.groups // s.tp, 1) < s.config.num_attention_heads // s.tp
    return is_grouped and not s.is_cpu and not _is_flash(s) and not _is_in_blocks(s)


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
