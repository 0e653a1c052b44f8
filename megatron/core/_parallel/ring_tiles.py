"""What a context-parallel rank's queries see of each rank's keys, cut into tiles that any kernel can take.

A tile joins one of the rank's two chunks with one of the other's, in all packed sequences at once. It has
only queries that see a key, and only keys that are seen, so no log-sum-exp is -inf. It is all worked out on
the host, once for a micro-batch and window.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, product
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from megatron.core._parallel import packing
from megatron.core._parallel.packing import Rows, Spans

Tokens: TypeAlias = slice | Tensor
"""Indexes dim 0 of a rank's tokens, none of them twice."""


@dataclass(frozen=True)
class Tile:
    number: int
    """No other tile of any rank has it."""
    rows: slice
    queries: Tokens
    keys: Tokens
    spans: Spans | None
    """None if there is only one."""
    is_causal: bool
    """The last query of a span sees its last key, and each earlier one a key less. Otherwise all see all."""
    has_window: bool
    """Whether the kernel must still apply the window."""


class _Runs(NamedTuple):
    """Runs of tokens, by their numbers on one rank."""

    starts: np.ndarray
    ends: np.ndarray


class _Chunks(NamedTuple):
    """A rank's early or late chunk of each sequence."""

    starts: np.ndarray
    ends: np.ndarray
    first_token: np.ndarray
    """The number, on that rank, of the token at each start."""

    def runs(self, starts: np.ndarray, ends: np.ndarray) -> _Runs:
        """Number a run of positions in each chunk."""
        shift = self.first_token - self.starts
        return _Runs(starts + shift, ends + shift)


class _Shape(NamedTuple):
    """A tile on the host. A pair of runs may be empty."""

    queries: _Runs
    keys: _Runs
    is_causal: bool = False
    has_window: bool = False
    is_reversed: bool = False


_planned: WeakKeyDictionary[Rows, dict[int, list[list[Tile]]]] = WeakKeyDictionary()


def by_step(rows: Rows, left: int) -> list[list[Tile]]:
    """List the tiles for the keys of the rank that is 0, 1, ... places before this one.

    A query sees `left` keys before its own, or all of them if that is negative.
    """
    by_window = _planned.setdefault(rows, {})
    if left not in by_window:
        reach = rows.length if left < 0 else min(left, rows.length)
        numbers = count(rows.rank, rows.ranks)
        sources = [(rows.rank - step) % rows.ranks for step in range(rows.ranks)]
        by_window[left] = [list(_tiles(rows, source, reach, numbers)) for source in sources]
    return by_window[left]


def _tiles(rows: Rows, source: int, left: int, numbers: Iterator[int]) -> Iterator[Tile]:
    pairs = list(product(_chunks(rows, rows.rank), _chunks(rows, source)))
    for row, document_starts in enumerate(rows.starts):
        samples = slice(0, None) if len(rows.starts) == 1 else slice(row, row + 1)
        for queries, keys in pairs:
            shapes = []
            if queries.starts[0] == keys.starts[0]:
                shapes = [_within(queries, document_starts)]
            elif queries.starts[0] > keys.starts[0]:
                shapes = _across(queries, keys, document_starts, left)
            for shape in shapes:
                if _is_used(shape).any():
                    yield _tile(next(numbers), samples, shape, rows.device)


def _chunks(rows: Rows, rank: int) -> list[_Chunks]:
    sizes = np.diff(rows.cuts) // (2 * rows.ranks)
    first_tokens = rows.cuts[:-1] // rows.ranks
    early, late = (rows.cuts[:-1] + chunk * sizes for chunk in (rank, 2 * rows.ranks - 1 - rank))
    return [_Chunks(early, early + sizes, first_tokens), _Chunks(late, late + sizes, first_tokens + sizes)]


def _within(chunks: _Chunks, document_starts: np.ndarray) -> _Shape:
    """Describe what chunks see of themselves: a causal span for each part of a document."""
    positions, chunk = packing.ranges(chunks.starts, chunks.ends)
    tokens = positions + (chunks.first_token - chunks.starts)[chunk]
    firsts = np.flatnonzero(np.diff(document_starts[positions], prepend=-1))
    lengths = np.diff(firsts, append=len(positions))
    runs = _Runs(tokens[firsts], tokens[firsts] + lengths)
    return _Shape(runs, runs, is_causal=True, has_window=True)


def _across(queries: _Chunks, keys: _Chunks, document_starts: np.ndarray, left: int) -> list[_Shape]:
    """Describe what chunks see of earlier ones. Only a chunk's first document can reach back.

    Its first queries see the same keys. From the knee on, the window hides one more key from each query:
    with both in reverse order, that is causal attention.
    """
    document = document_starts[queries.starts]
    first_key = np.maximum.reduce([keys.starts, document, queries.starts - left])
    document_end = np.searchsorted(document_starts, document, side="right")
    end = np.minimum.reduce([queries.ends, document_end, keys.ends + left])
    knee = np.where(first_key + left + 1 < end, first_key + left, end)
    seen = keys.runs(first_key, keys.ends)
    return [
        _Shape(queries.runs(queries.starts, knee), seen),
        _Shape(queries.runs(knee, end), seen, is_causal=True, is_reversed=True),
    ]


def _is_used(shape: _Shape) -> np.ndarray:
    return (shape.queries.starts < shape.queries.ends) & (shape.keys.starts < shape.keys.ends)


def _tile(number: int, samples: slice, shape: _Shape, device: torch.device) -> Tile:
    is_used = _is_used(shape)
    both = [_Runs(runs.starts[is_used], runs.ends[is_used]) for runs in (shape.queries, shape.keys)]
    queries, keys = (_tokens(runs, shape.is_reversed, device) for runs in both)
    lengths = np.stack([runs.ends - runs.starts for runs in both])
    if shape.is_reversed:
        lengths = lengths[:, ::-1]
    spans = None
    if is_used.sum() > 1:
        offsets = np.pad(lengths.cumsum(axis=1), ((0, 0), (1, 0)))
        sizes = torch.from_numpy(np.array([lengths.shape[1], *lengths.max(axis=1)]))
        spans = Spans(packing.upload(np.ascontiguousarray(offsets, np.int32), device), sizes, rows=1)
    return Tile(number, samples, queries, keys, spans, shape.is_causal, shape.has_window)


def _tokens(runs: _Runs, is_reversed: bool, device: torch.device) -> Tokens:
    """Use a slice, which takes no copy, wherever it can do."""
    if not is_reversed and (runs.starts[1:] == runs.ends[:-1]).all():
        return slice(int(runs.starts[0]), int(runs.ends[-1]))
    tokens, _ = packing.ranges(runs.starts, runs.ends)
    return packing.upload(tokens[::-1].copy() if is_reversed else tokens, device)
