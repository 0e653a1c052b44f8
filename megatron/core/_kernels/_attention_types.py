"""What every attention kernel is told, beside its queries, keys and values."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron.core._base import rng
from megatron.core._parallel.packing import Spans

UNLIMITED = -1


@dataclass(frozen=True)
class Visibility:
    """Which keys each query sees. By default: causal, with the queries as the last of the keys' tokens."""

    left: int = UNLIMITED
    """How many keys before its own a query sees."""
    right: int = 0
    """How many after it. Only a caller's mask comes with more than 0, and only it or a ring with no limit."""
    spans: Spans | None = None
    """Documents, packed sequences and context-parallel chunks. No query sees beyond its span."""
    hidden: Tensor | None = None
    """A caller's mask, [b or 1, 1, queries, keys], True where hidden. It does not combine with `spans`."""
    own_keys: Tensor | None = None
    """With a mask, each query's own key, if the queries are not the last tokens."""

    @property
    def is_plain(self) -> bool:
        return self.left == UNLIMITED and self.right == 0 and self.spans is None and self.hidden is None

    def key_ranges(self, queries: int, keys: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return each query's first key, and the one after its last: each int32 [b or 1, queries]."""
        if self.spans is not None:
            firsts, own, ends = _own_spans(self.spans, queries, keys)
        else:
            own = torch.arange(keys - queries, keys, dtype=torch.int32, device=device)[None]
            if self.own_keys is not None:
                own = self.own_keys.int()[None]
            firsts, ends = torch.zeros_like(own), torch.full_like(own, keys)
        if self.left != UNLIMITED:
            firsts = torch.maximum(firsts, own - min(self.left, keys))
        if self.right != UNLIMITED:
            ends = own + (min(self.right, keys) + 1)
        return firsts, ends


def _own_spans(spans: Spans, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first key of each query's span, its own key, and the key after the span."""
    query_offsets, key_offsets = spans.offsets
    numbers = torch.arange(spans.rows * queries, dtype=torch.int32, device=key_offsets.device)
    numbers = numbers.view(spans.rows, queries)
    following = torch.searchsorted(query_offsets, numbers, right=True)
    earlier_rows = numbers // queries * keys
    ends = key_offsets[following] - earlier_rows
    return key_offsets[following - 1] - earlier_rows, ends - (query_offsets[following] - numbers), ends


@dataclass(frozen=True)
class ScoreDropout:
    """On the CPU the mask is keyed by sample, head and both positions. A GPU's kernels draw their own."""

    probability: float
    key: int | Tensor
    first_sample: int | Tensor
    """In compiled code, these two are scalars on the host, until an operator has unpacked them."""
    first_head: int
    context_rank: int
    """Or any number that tells this call from the others for the same heads."""
    query_positions: Tensor
    key_positions: Tensor

    def coordinates(self, rows: int, heads: int) -> list[Tensor]:
        """Return the coordinates of the scores, [b, heads, queries, keys]."""
        origin = int(self.first_sample), self.first_head, 0, 0
        samples, head_numbers, _, _ = rng.grid(origin, (rows, heads, 0, 0), self.key_positions.device)
        return [samples, head_numbers, self.query_positions[:, None], self.key_positions]

    @property
    def seed(self) -> int:
        """Seed a kernel that draws from torch's generator. Its masks repeat, but differ between layouts."""
        return rng.derive_key(int(self.key), int(self.first_sample), self.first_head, self.context_rank)


def _on_the_host(number: int | Tensor) -> Tensor:
    return number if isinstance(number, Tensor) else torch.full((), number, dtype=torch.int64, device="cpu")


def seeded_for(dropout: ScoreDropout | None, device: torch.device) -> AbstractContextManager:
    return nullcontext() if dropout is None else rng.seeded(device, dropout.seed)


@dataclass(frozen=True)
class Settings:
    scale: float
    visibility: Visibility
    """It has no default, since torch 2.11 cannot compile one that is an object."""
    dropout: ScoreDropout | None = None
    deterministic: bool = False
    """Add up the queries' gradient in a fixed order, even if torch has not been told to."""

    def flatten(self) -> tuple[list[Tensor | None], list[int], list[float]]:
        """Return the settings as tensors, integers and reals, which an operator can take."""
        seen, spans, dropout = self.visibility, self.visibility.spans, self.dropout
        tensors = [seen.hidden, seen.own_keys, None, None, None, None, None]
        integers = [int(self.deterministic), seen.left, seen.right, 0]
        reals = [self.scale]
        if spans is not None:
            tensors[2:4] = spans.offsets, spans.sizes
            integers[3] = spans.rows
        if dropout is not None:
            tensors[4:6] = dropout.query_positions, dropout.key_positions
            tensors[6] = torch.stack([_on_the_host(dropout.key), _on_the_host(dropout.first_sample)])
            integers += [dropout.first_head, dropout.context_rank]
            reals.append(dropout.probability)
        return tensors, integers, reals

    @staticmethod
    def unflatten(tensors: list[Tensor | None], integers: list[int], reals: list[float]) -> "Settings":
        hidden, own_keys, offsets, sizes, query_positions, key_positions, key_and_sample = tensors
        deterministic, left, right, rows = integers[:4]
        spans = dropout = None
        if offsets is not None and sizes is not None:
            spans = Spans(offsets, sizes, rows)
        if query_positions is not None and key_positions is not None and key_and_sample is not None:
            key, sample = key_and_sample.tolist()
            head, rank = integers[4:]
            dropout = ScoreDropout(reals[1], key, sample, head, rank, query_positions, key_positions)
        visibility = Visibility(left, right, spans, hidden, own_keys)
        return Settings(reals[0], visibility, dropout, bool(deterministic))


class Heads(NamedTuple):
    """[queries, b, heads, d], [keys, b, groups, d] and [keys, b, groups, any width]; or their gradients."""

    query: Tensor
    key: Tensor
    value: Tensor


class Attended(NamedTuple):
    output: Tensor
    """[queries, b, heads, the values' width], contiguous."""
    statistics: Tensor
    """Each row's log-sum-exp, [b, heads, queries]. The C++ keeps two such: the peak, and one over the sum."""
    random_state: Tensor
    """int64 [2], from which a GPU's kernel draws its dropout mask again."""


class Kernel(Protocol):
    def forward(self, heads: Heads, settings: Settings) -> Attended: ...

    def backward(self, heads: Heads, settings: Settings, attended: Attended, grad: Tensor) -> Heads: ...


def no_random_state(like: Tensor) -> Tensor:
    return like.new_empty(2, dtype=torch.int64)
