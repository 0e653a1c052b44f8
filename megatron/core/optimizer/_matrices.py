"""The whole matrices behind a rank's weights, and which of the ranks that share one transforms it."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from megatron.core._base.sharding import Sharding
from megatron.core.optimizer._rule import MatrixRule


class Form:
    """The matrices of a dense weight, or of one expert's. A tensor-parallel rank holds a block of it."""

    def __init__(self, rule: MatrixRule, sharding: Sharding) -> None:
        self.shape = rows, columns = sharding.shape[-2:]
        self.size = rows * columns
        self._rows = rule.matrix_rows(sharding)
        self._repeats = rows // sum(self._rows)
        self.flops = sum(rule.flops(self._repeats * count, columns) for count in self._rows)
        self.is_tied = "embd" in sharding.partial_over

        stacked = len(sharding.shape) - 2
        cuts = [split for split in sharding.splits if split.dim >= stacked and split.parts > 1]
        self.blocks = [Sharding(self.shape)]
        """Of each tensor-parallel rank; just one if they all hold the whole."""
        if cuts:
            (cut,) = cuts
            by_rank = (replace(cut, dim=cut.dim - stacked, index=index) for index in range(cut.parts))
            self.blocks = [Sharding(self.shape, (split,)) for split in by_rank]
        self.is_cut = bool(cuts)
        self.block_size = prod(self.blocks[0].local_shape)

    def join(self, blocks: Sequence[Tensor]) -> Tensor:
        """Put the flattened blocks together."""
        if not self.is_cut:
            return blocks[0].view(self.shape)
        whole = blocks[0].new_empty(self.shape)
        for sharding, block in zip(self.blocks, blocks, strict=True):
            for piece in sharding.pieces():
                whole[piece.in_whole] = block.view(sharding.local_shape)[piece.local]
        return whole

    def block(self, whole: Tensor, tensor_rank: int) -> Tensor:
        """Return that rank's block, flattened."""
        block = self.blocks[tensor_rank].local_part(whole) if self.is_cut else whole
        return block.flatten()

    def unfuse(self, whole: Tensor) -> list[Tensor]:
        columns = self.shape[1]
        parts = whole.view(self._repeats, -1, columns).split(list(self._rows), dim=1)
        return [part.reshape(-1, columns) for part in parts]

    def fuse(self, matrices: Sequence[Tensor]) -> Tensor:
        if len(matrices) == 1:
            return matrices[0]
        parts = [matrix.unflatten(0, (self._repeats, -1)) for matrix in matrices]
        return torch.cat(parts, dim=1).view(self.shape)


def transform(rule: MatrixRule, forms: Sequence[Form], wholes: Sequence[Tensor]) -> list[Tensor]:
    """Transform every matrix in `wholes`, with one call for each shape.

    A weight tied across stages goes alone: in unlike batches, its two copies might round differently.
    """
    matrices = [form.unfuse(whole) for form, whole in zip(forms, wholes, strict=True)]
    batches: dict[object, list[tuple[int, int]]] = {}
    for number, (form, parts) in enumerate(zip(forms, matrices, strict=True)):
        for part, matrix in enumerate(parts):
            kind = matrix.shape, number if form.is_tied else None
            batches.setdefault(kind, []).append((number, part))
    for places in batches.values():
        results = rule.transform(torch.stack([matrices[number][part] for number, part in places]))
        for (number, part), result in zip(places, results, strict=True):
            matrices[number][part] = result
    return [form.fuse(parts) for form, parts in zip(forms, matrices, strict=True)]


def deal(sizes: Sequence[int], costs: Sequence[int], ranks: int, limit: int) -> Iterator[dict[int, int]]:
    """Deal matrices out in rounds. Each round maps the numbers of some consecutive ones to their ranks.

    The costliest goes first, to the least loaded rank. One that has `limit` elements gets no more in that
    round, which bounds its temporary memory.
    """
    for numbers in _rounds(sizes, ranks, limit):
        owners = dict.fromkeys(numbers, 0)
        loads = [(False, 0, rank, 0) for rank in range(ranks)]
        for number in sorted(numbers, key=costs.__getitem__, reverse=True):
            _, cost, rank, size = loads[0]
            owners[number] = rank
            cost, size = cost + costs[number], size + sizes[number]
            heapq.heapreplace(loads, (size >= limit, cost, rank, size))
        yield owners


def _rounds(sizes: Sequence[int], ranks: int, limit: int) -> Iterator[range]:
    """Take `limit` elements for each rank at a time. A larger matrix fills one rank, and no more."""
    start = filled = 0
    for number, size in enumerate(sizes):
        if filled + min(size, limit) > ranks * limit:
            yield range(start, number)
            start, filled = number, 0
        filled += min(size, limit)
    if sizes:
        yield range(start, len(sizes))
