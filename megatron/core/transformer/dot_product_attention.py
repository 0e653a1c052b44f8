"""Causal attention over this rank's heads and its part of the sequence."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from megatron.core import _comm, _context_parallel, _microbatch, _rng, _transfers
from megatron.core._context_parallel import in_order
from megatron.core._errors import UserError
from megatron.core._kernels.attention import attention
from megatron.core._kernels.dropout import Dropout
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer._noise import TokenNoise
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["DotProductAttention"]

_SMALLEST_BLOCK = 256
"""Queries with a sliding window go in blocks, each with only the keys in its reach."""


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

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None) -> Tensor:
        """[s/CP, b, heads, d] to [s/CP, b, heads x d]. Keys and values are all-gathered over CP.

        `attention_mask` is [b or 1, 1, s/CP, s] and True where hidden. None is causal.
        """
        cp = self.pg_collection.cp
        ranks = _comm.size(cp)
        boundaries = _microbatch.current().boundaries or (0, len(query) * ranks)
        lengths = [(end - start) // ranks for start, end in pairwise(boundaries)]
        if len(lengths) > 1 and attention_mask is not None:
            raise UserError("Packed sequences are causal; pass attention_mask=None with packed_seq_params.")
        if attention_mask is not None and (
            attention_mask.dtype != torch.bool or attention_mask.shape[2:] != (len(query), boundaries[-1])
        ):
            raise UserError(
                f"attention_mask is {attention_mask.dtype} {list(attention_mask.shape)}; give None for "
                f"causal, or bool [b or 1, 1, {len(query)}, {boundaries[-1]}] with True where hidden."
            )
        keys, values = (_split(_transfers.all_gather(x[None], cp), lengths, 1) for x in (key, value))
        dropping = self.training and self.config.attention_dropout > 0
        first_sample = self._noise.first_sample(query.shape[1]) if dropping else None
        contexts = [
            self._attend(q, in_order(k), in_order(v), attention_mask, first_sample, start)
            for q, k, v, start in zip(_split(query, lengths, 0), keys, values, boundaries, strict=False)
        ]
        return _join(contexts).flatten(2)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        first_sample: int | None,
        start: int,
    ) -> Tensor:
        """One sequence, which begins at position `start` of its row: each block of queries in turn."""
        left, right = (len(key) if reach < 0 else reach for reach in self.config.window_size or (-1, -1))
        right = 0 if mask is None else right
        blocks = _context_parallel.chunks(len(key), self.pg_collection.cp)
        if left < len(key) - 1:
            size = max(left, _SMALLEST_BLOCK)
            blocks = [chunk[first : first + size] for chunk in blocks for first in range(0, len(chunk), size)]
        lengths = [len(block) for block in blocks]
        masks: Any = [None] * len(blocks) if mask is None else mask.split(lengths, dim=2)
        contexts = []
        for block, queries, given in zip(blocks, _split(query, lengths, 0), masks, strict=True):
            seen = slice(max(block.start - left, 0), min(block.stop + right, len(key)))
            q, k, v = (x.permute(1, 2, 0, 3) for x in (queries, _rows(key, seen), _rows(value, seen)))
            hidden = None if given is None else given[..., seen]
            if block[-1] - left > 0 or (given is not None and block[0] + right < len(key) - 1):
                outside = _outside_window(block, seen, left, right, q.device)
                hidden = outside if hidden is None else hidden | outside
            dropout = None
            if first_sample is not None:
                dropout = self._dropout(q, k, first_sample, start + block.start, seen.start)
            contexts.append(attention(q, k, v, hidden, self.softmax_scale, dropout).permute(2, 0, 1, 3))
        return _join(contexts)

    def _dropout(self, query: Tensor, key: Tensor, sample: int, position: int, key_position: int) -> Dropout:
        """For the block of scores that begins at the given coordinates."""
        origin = sample, _comm.rank(self.pg_collection.tp) * query.shape[1], position, key_position
        shape = *query.shape[:3], key.shape[2]
        return Dropout(
            self.config.attention_dropout, self._noise.key, _rng.grid(origin, shape, query.device), origin
        )


def _outside_window(queries: range, keys: slice, left: int, right: int, device: torch.device) -> Tensor:
    """[1, 1, queries, keys], True where hidden."""
    rows, columns = _rng.grid((queries.start, keys.start), (len(queries), keys.stop - keys.start), device)
    return ((columns < rows - left) | (columns > rows + right))[None, None]


def _split(x: Tensor, lengths: list[int], dim: int) -> tuple[Tensor, ...]:
    """Like `_rows` and `_join`, it spares the usual single piece a copy in forward or backward."""
    return (x,) if len(lengths) == 1 else x.split(lengths, dim)


def _rows(x: Tensor, run: slice) -> Tensor:
    return x if run.stop - run.start == len(x) else x[run]


def _join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
