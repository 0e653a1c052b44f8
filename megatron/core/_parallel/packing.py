"""Where the sequences and documents of a micro-batch lie, as one context-parallel rank needs to know it.

It is all worked out once, on the host, with no loop over the sequences. Every tensor is linear in the length
of a row, and no shape depends on the boundaries, so new ones compile nothing again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from megatron.core._base import hardware
from megatron.core._base.errors import UserError


@dataclass(frozen=True)
class Spans:
    """Consecutive runs of queries, each with its own run of keys. The queries are the last of those tokens.

    A span may have keys and no queries. It always has a key.
    """

    offsets: Tensor
    """int32 [2, capacity]: where the spans begin among the queries and among the keys, then the totals."""
    sizes: Tensor
    """On the host: the number of spans, the most queries in one, and the most keys."""
    rows: int
    """The offsets count through this many rows, one after another. If 1, all rows have the same spans."""


@dataclass(frozen=True, eq=False)
class Rows:
    """A micro-batch's rows on the host, from which more is worked out only if attention asks for it."""

    cuts: np.ndarray
    """Between the packed sequences, from 0 to the length of a row."""
    starts: np.ndarray
    """[b or 1, s]: where each token's document or packed sequence begins."""
    ranks: int
    rank: int
    device: torch.device

    @property
    def length(self) -> int:
        return int(self.cuts[-1])

    @cached_property
    def unsplit(self) -> "Boundaries":
        """Describe the same rows for a rank that has all their tokens."""
        with torch.inference_mode(False):
            return _describe(self.cuts, self.starts, 1, 0, self.device)

    @cached_property
    def places_by_rank(self) -> Tensor:
        """[CP, s / CP]: every rank's `Boundaries.places`."""
        places = np.arange(self.length) - self.cuts[:-1].repeat(np.diff(self.cuts))
        held = [_positions_of_rank(self.cuts, self.ranks, rank) for rank in range(self.ranks)]
        return upload(places[np.stack(held)], self.device)


@dataclass(frozen=True)
class Boundaries:
    positions: Tensor
    """[s / CP]: of this rank's tokens, in the whole row."""
    places: Tensor
    """[s / CP]: the same, from 0 in each packed sequence."""
    ends: Tensor
    """[s / CP]: the position at which each one's packed sequence ends."""
    gathered: Tensor
    """[s]: where each position is found once the ranks' tokens are laid end to end."""
    keys: Tensor
    """Likewise for the keys of `spans`: for each chunk on this rank, its sequence up to the chunk's end."""
    key_places: Tensor
    document_places: Tensor
    """int32 [s, b or 1]: of all the ranks' tokens, from 0 in each document and packed sequence."""
    spans: Spans
    rows: Rows


def of_sequences(cuts: Sequence[int], ranks: int, rank: int, device: torch.device) -> Boundaries:
    """Describe rows that all hold packed sequences between `cuts`, which rise from 0 to their length."""
    if cuts[0] != 0 or (np.diff(cuts) < 0).any():
        raise UserError(f"cu_seqlens {list(cuts)} must rise from 0.")
    return _describe(np.unique(cuts), np.zeros((1, cuts[-1]), np.int64), ranks, rank, device)


def of_documents(starts: np.ndarray, ranks: int, rank: int, device: torch.device) -> Boundaries:
    """Describe rows of one sequence each. `starts` [b, s] says where each token's document begins."""
    return _describe(np.array([0, starts.shape[1]]), starts, ranks, rank, device)


@lru_cache(maxsize=8)
def of_whole_rows(length: int, ranks: int, rank: int, device: torch.device) -> Boundaries:
    """Describe rows of one document each, by the same tensors every time, so a step uploads nothing."""
    with torch.inference_mode(False):
        return of_sequences((0, length), ranks, rank, device)


def chunk_size(length: int, ranks: int) -> int:
    """Return the length of each of the 2 x `ranks` chunks of a sequence."""
    if length % (2 * ranks):
        raise UserError(
            f"A sequence of {length} cannot be cut into 2 x {ranks} context-parallel chunks; pad it."
        )
    return length // (2 * ranks)


def _describe(
    cuts: np.ndarray, starts: np.ndarray, ranks: int, rank: int, device: torch.device
) -> Boundaries:
    chunk_starts, chunk_ends, sequences = _chunks(cuts, ranks, rank)
    positions, chunk_of_query = ranges(chunk_starts, chunk_ends)
    key_positions, chunk_of_key = ranges(cuts[sequences], chunk_ends)
    places = positions - cuts[sequences[chunk_of_query]]

    chunk_keys = chunk_ends - cuts[sequences]
    own_keys = (chunk_keys.cumsum() - chunk_keys)[chunk_of_query] + places
    first_keys = own_keys - np.minimum(places, positions - starts[:, positions])

    held = [_positions_of_rank(cuts, ranks, other) for other in range(ranks)]
    gathered = np.empty(cuts[-1], np.int64)
    gathered[np.concatenate(held)] = np.arange(cuts[-1])
    restarts = np.maximum(starts, cuts[:-1].repeat(np.diff(cuts)))
    return Boundaries(
        positions=upload(positions, device),
        places=upload(places, device),
        ends=upload(cuts[sequences[chunk_of_query] + 1], device),
        gathered=upload(gathered, device),
        keys=upload(gathered[key_positions], device),
        key_places=upload(key_positions - cuts[sequences[chunk_of_key]], device),
        document_places=upload(np.ascontiguousarray((np.arange(cuts[-1]) - restarts).T, np.int32), device),
        spans=_spans(first_keys, own_keys, device),
        rows=Rows(cuts, restarts, ranks, rank, device),
    )


def _positions_of_rank(cuts: np.ndarray, ranks: int, rank: int) -> np.ndarray:
    chunk_starts, chunk_ends, _ = _chunks(cuts, ranks, rank)
    positions, _ = ranges(chunk_starts, chunk_ends)
    return positions


def _chunks(cuts: np.ndarray, ranks: int, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the start, the end and the sequence of each chunk that `rank` holds."""
    lengths, sequences = np.diff(cuts), np.arange(len(cuts) - 1)
    if ranks == 1:
        return cuts[:-1], cuts[1:], sequences
    least_divisible = int(lengths[np.argmax(lengths % (2 * ranks))])
    chunk_size(least_divisible, ranks)  # Raises the error, if any length does not divide.
    sizes = lengths[:, None] // (2 * ranks)
    starts = cuts[:-1, None] + sizes * [rank, 2 * ranks - 1 - rank]
    return starts.ravel(), (starts + sizes).ravel(), sequences.repeat(2)


def ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of all these ranges, one range after another, and the range that each comes from."""
    lengths = ends - starts
    source = np.arange(len(lengths)).repeat(lengths)
    return np.arange(len(source)) + (ends - lengths.cumsum())[source], source


def _spans(first_keys: np.ndarray, own_keys: np.ndarray, device: torch.device) -> Spans:
    """Find the spans in which query i of row r sees the keys from `first_keys[r, i]` to `own_keys[i]`."""
    rows, queries = first_keys.shape
    earlier_rows = np.arange(rows)[:, None] * (own_keys[-1] + 1)
    firsts, ends = (first_keys + earlier_rows).ravel(), (own_keys + 1 + earlier_rows).ravel()
    query_starts = np.flatnonzero(np.diff(firsts, prepend=-1))
    query_ends = np.append(query_starts[1:], len(firsts))

    # Before a chunk's first document lie keys that no query sees. They make a span without queries.
    query_offsets = np.stack([query_starts, query_ends], axis=1).ravel()
    key_offsets = np.stack([firsts[query_starts], ends[query_ends - 1]], axis=1).ravel()
    has_keys = np.diff(key_offsets, prepend=0) > 0
    used = np.pad(np.stack([query_offsets, key_offsets])[:, has_keys], ((0, 0), (1, 0)))

    capacity = rows * (queries + 2) + 1
    offsets = np.pad(used, ((0, 0), (0, capacity - used.shape[1])), mode="edge")
    sizes = np.array([used.shape[1] - 1, *np.diff(used).max(axis=1)])
    return Spans(upload(np.ascontiguousarray(offsets, np.int32), device), torch.from_numpy(sizes), rows)


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    return hardware.upload(torch.from_numpy(values), device)
