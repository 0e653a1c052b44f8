"""Attention whose keys and values go round a ring of context-parallel ranks.

A rank attends to one rank's block while the next is on its way, and merges the results by their log-sum-exp.
Backward keeps only the rank's own heads: the blocks go round again, each followed by its gradient so far.
Long sequences take several laps, each with a share of the key heads, which keeps the buffers small.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._kernels import _attention_sinks
from megatron.core._kernels._attention_types import (
    UNLIMITED,
    Attended,
    Heads,
    Settings,
    Visibility,
    no_random_state,
)
from megatron.core._kernels.attention import attend_to_part, checked_heads, differentiate_part
from megatron.core._parallel import comm, ring_tiles
from megatron.core._parallel.comm import Group, Pending
from megatron.core._parallel.packing import Rows
from megatron.core._parallel.ring_tiles import Tile

_MOST_LAPS = 8
_LEAST_SCORES_ON_A_CPU, _LEAST_SCORES_ON_A_GPU = 2**21, 2**29
"""Between a lap's queries and one block. With fewer, launching the work would take as long as doing it."""


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    settings: Settings,
    kernel: str,
    sinks: Tensor | None,
    largest: Tensor | None,
    rows: Rows,
    cp: Group,
) -> Tensor:
    """Compute causal `attention` of this rank's tokens of `rows`, from the heads of those tokens alone.

    Of the visibility only the window counts. Dropout's key positions are those of all ranks, [CP, s / CP].
    """
    heads = checked_heads(query, key, value, settings)
    if len(rows.starts) not in (1, query.shape[1]):
        raise ValueError(
            f"The documents are those of {len(rows.starts)} rows, but there are {query.shape[1]}."
        )
    ring = _Ring(cp, ring_tiles.by_step(rows, settings.visibility.left), settings, kernel)
    return _RingAttention.apply(*heads, sinks, largest, ring)


def count_laps(tokens: int, rows: int, heads: int, groups: int, is_cpu: bool) -> int:
    """Count the equal shares in which the key heads travel. `tokens` are this rank's, in each row."""
    worth_it = tokens**2 * rows * heads // (_LEAST_SCORES_ON_A_CPU if is_cpu else _LEAST_SCORES_ON_A_GPU)
    most = max(min(worth_it, _MOST_LAPS), 1)
    return max(laps for laps in range(1, most + 1) if groups % laps == 0)


@dataclass(frozen=True)
class _Ring:
    cp: Group
    tiles: Sequence[Sequence[Tile]]
    """For the block of each step."""
    settings: Settings
    kernel: str

    def pass_on(self, block: Tensor) -> Pending:
        """Start sending `block` to the next rank. The result is the one from the rank before."""
        ranks, rank = comm.size(self.cp), comm.rank(self.cp)
        after, before = (rank + 1) % ranks, (rank - 1) % ranks
        pending = comm.start_point_to_point({after: block}, {before: torch.empty_like(block)}, self.cp)
        return Pending(lambda: pending.wait()[before])

    def blocks(self, own: Heads) -> Iterator[Tensor]:
        """Yield each step's keys and values, side by side, while those of the next are on their way."""
        block = torch.cat([own.key, own.value], dim=-1).contiguous()
        for _ in range(comm.size(self.cp) - 1):
            following = self.pass_on(block)
            yield block
            block = following.wait()
        yield block

    def settings_of(self, tile: Tile, step: int, first_head: int) -> Settings:
        left = self.settings.visibility.left if tile.has_window else UNLIMITED
        visibility = Visibility(left, 0 if tile.is_causal else UNLIMITED, tile.spans)
        if (dropout := self.settings.dropout) is not None:
            source = (comm.rank(self.cp) - step) % comm.size(self.cp)
            dropout = dataclasses.replace(
                dropout,
                first_sample=int(dropout.first_sample) + tile.rows.start,
                first_head=dropout.first_head + first_head,
                context_rank=tile.number,
                query_positions=dropout.query_positions[tile.queries],
                key_positions=dropout.key_positions[source][tile.keys],
            )
        return dataclasses.replace(self.settings, visibility=visibility, dropout=dropout)


class _Lap:
    """One journey round the ring, with a share of the heads. Statistics are [s, b, heads], like the heads."""

    def __init__(self, ring: _Ring, heads: Heads, number: int, laps: int) -> None:
        self._ring, self._number, self._laps = ring, number, laps
        self._heads = Heads(*map(self.share, heads))
        self._first_head = number * self._heads.query.shape[2]

    def share(self, x: Tensor, dim: int = 2) -> Tensor:
        return x.chunk(self._laps, dim)[self._number]

    def attend(self, output: Tensor, log_sums: Tensor, largest: Tensor | None, drawn: dict) -> None:
        """Merge each tile into `output` and `log_sums`. `drawn` gets the states of a GPU kernel's dropout."""
        for step, block in enumerate(self._ring.blocks(self._heads)):
            for tile in self._ring.tiles[step]:
                settings = self._ring.settings_of(tile, step, self._first_head)
                part = attend_to_part(self._heads_of(tile, block), settings, self._ring.kernel, largest)
                _merge(output, log_sums, tile, part)
                if settings.dropout is not None:
                    drawn[self._number, tile.number] = part.random_state
                del part

    def differentiate(self, output: Tensor, log_sums: Tensor, grad: Tensor, drawn: dict, sums: Heads) -> None:
        """Add the gradients of this lap's heads to `sums`."""
        ring = self._ring

        def add(tiles: Sequence[Tile], step: int, block: Tensor | None, sums: Heads) -> None:
            for tile in tiles:
                queries, keys = (tile.queries, tile.rows), (tile.keys, tile.rows)
                state = drawn.get((self._number, tile.number), no_random_state(grad))
                whole = Attended(output[queries], log_sums[queries].permute(1, 2, 0).contiguous(), state)
                settings = ring.settings_of(tile, step, self._first_head)
                heads = self._heads_of(tile, block)
                part = differentiate_part(heads, settings, ring.kernel, whole, grad[queries])
                sums.query[queries] += part.query
                sums.key[keys] += part.key
                sums.value[keys] += part.value
                del part

        # This rank's own tiles hide the first block's journey, and the last gradient's.
        *first_tiles, last_tile = ring.tiles[0]
        arriving = None
        for step, block in enumerate(ring.blocks(self._heads)):
            if step == 0:
                add(first_tiles, 0, None, sums)
                continue
            d_block = torch.zeros_like(block)
            add(ring.tiles[step], step, block, Heads(sums.query, *self._split(d_block)))
            if arriving is not None:
                d_block += arriving.wait()
                arriving = None
            arriving = ring.pass_on(d_block)
        add([last_tile], 0, None, sums)
        assert arriving is not None
        d_key, d_value = self._split(arriving.wait())
        sums.key.add_(d_key)
        sums.value.add_(d_value)

    def _split(self, block: Tensor) -> tuple[Tensor, Tensor]:
        key_size = self._heads.key.shape[3]
        return block[..., :key_size], block[..., key_size:]

    def _heads_of(self, tile: Tile, block: Tensor | None) -> Heads:
        """Cut out the tile's heads. A `block` of None stands for this rank's own."""
        query, key, value = self._heads
        if block is not None:
            key, value = self._split(block)
        return Heads(query[tile.queries, tile.rows], key[tile.keys, tile.rows], value[tile.keys, tile.rows])


def _merge(output: Tensor, log_sums: Tensor, tile: Tile, part: Attended) -> None:
    """Give the part its share of each softmax. What came before may be nothing, with a log-sum of -inf."""
    queries = tile.queries, tile.rows
    of_part = part.statistics.permute(2, 0, 1)
    share = (of_part - log_sums[queries]).sigmoid_()[..., None]
    output[queries] = output[queries].lerp_(part.output.to(output.dtype), share)
    log_sums[queries] = torch.logaddexp(log_sums[queries], of_part)


def _laps(ring: _Ring, heads: Heads) -> list[_Lap]:
    tokens, rows, count, _ = heads.query.shape
    laps = count_laps(tokens, rows, count, heads.key.shape[2], heads.query.is_cpu)
    return [_Lap(ring, heads, number, laps) for number in range(laps)]


class _RingAttention(torch.autograd.Function):
    """The output and the queries' gradient are summed in at least fp32; the others in their own dtype."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        largest: Tensor | None,
        ring: _Ring,
    ) -> Tensor:
        wide = torch.promote_types(query.dtype, torch.float32)
        output = query.new_zeros(*query.shape[:3], value.shape[3])
        log_sums = query.new_full(query.shape[:3], -torch.inf, dtype=wide)
        ctx.ring, ctx.drawn = ring, {}
        for lap in _laps(ring, Heads(query, key, value)):
            own_output, own_log_sums = lap.share(output).to(wide), lap.share(log_sums)
            lap.attend(
                own_output, own_log_sums, None if largest is None else lap.share(largest, 0), ctx.drawn
            )
            if sinks is not None:
                _attention_sinks.shrink_(own_output, own_log_sums.permute(1, 2, 0), lap.share(sinks, 0))
            lap.share(output).copy_(own_output)
            del own_output
        ctx.save_for_backward(query, key, value, sinks, output, log_sums)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_sums = ctx.saved_tensors
        d_sinks = None
        if sinks is not None:
            by_head = log_sums.permute(1, 2, 0)
            if ctx.needs_input_grad[3]:
                d_sinks = _attention_sinks.gradient(output, grad, by_head, sinks)
            log_sums = _attention_sinks.log_sum_exp(by_head, sinks).permute(2, 0, 1)
        d_query, d_key, d_value = (x.new_zeros(x.shape) for x in (query, key, value))
        for lap in _laps(ctx.ring, Heads(query, key, value)):
            sums = Heads(lap.share(d_query).to(log_sums.dtype), lap.share(d_key), lap.share(d_value))
            lap.differentiate(lap.share(output), lap.share(log_sums), lap.share(grad), ctx.drawn, sums)
            lap.share(d_query).copy_(sums.query)
            del sums
        return d_query, d_key, d_value, d_sinks, None, None
