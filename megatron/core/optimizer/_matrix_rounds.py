"""Brings each matrix of a `MatrixRule` together on one rank, and the result back to all that update it.

    runs of the buckets ──DP──► a TP rank's block ──TP──► the whole matrix, on its owner
                                                                  │ transform
    master weights      ◄──DP── a TP rank's block ◄──TP── the result

For experts, the groups are expert DP and expert TP. Without the distributed optimizer every replica holds the
whole block, so the first arrow sends nothing and the last is a broadcast.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import _shards
from megatron.core.optimizer._groups import Group, Groups
from megatron.core.optimizer._matrices import Form, deal, transform
from megatron.core.optimizer._rule import MatrixRule, Settings
from megatron.core.optimizer._shards import Shard
from megatron.core.optimizer._update import as_batch


class _Sharing(NamedTuple):
    """What the matrices of one round have in common."""

    data: comm.Group
    tensor: comm.Group
    is_replicated: bool
    """Several data-parallel ranks update each element."""
    dtype: torch.dtype
    device: torch.device


class _Block(NamedTuple):
    """A tensor-parallel rank's part of a dense weight or of one expert's."""

    form: Form
    elements: range
    """In the flattened parameter."""
    spans: Sequence[range]
    """The parameter's elements that each data-parallel rank updates."""
    shard: Shard | None


class _Dealt:
    """A block, and the rank that transforms its matrices."""

    def __init__(self, block: _Block, owner: int, sharing: _Sharing) -> None:
        self.form = block.form
        self.data_rank, self.tensor_rank = divmod(owner, comm.size(sharing.tensor))
        self.run: tuple[Shard, slice] | None = None
        """What this rank updates of it."""
        if block.shard and (own := _overlap(block.shard.span, block.elements)):
            first = block.shard.span.start
            self.run = block.shard, slice(own.start - first, own.stop - first)
        self.holders: dict[int, int] = {}
        """How many of its elements each data-parallel rank updates. Only `data_rank` needs to know."""
        if self.data_rank == comm.rank(sharing.data):
            counts = (len(_overlap(span, block.elements)) for span in block.spans)
            self.holders = {rank: count for rank, count in enumerate(counts) if count}


def plan_rounds(
    group: Group, groups: Groups, chunks: Sequence[DistributedDataParallel], shard_of: Mapping[int, Shard]
) -> list["Round"]:
    """Plan the step of one group. Ranks that share matrices come to the same plan without a message."""
    rule = group.rule
    if not isinstance(rule, MatrixRule):
        return []
    alike: dict[_Sharing, list[_Block]] = {}
    for chunk in chunks:
        for sharing, block in _blocks(rule, group, groups, chunk, shard_of):
            alike.setdefault(sharing, []).append(block)
    rounds = []
    for sharing, blocks in alike.items():
        sizes, costs = [block.form.size for block in blocks], [block.form.flops for block in blocks]
        ranks = comm.size(sharing.data) * comm.size(sharing.tensor)
        limit = _shards.CPU_RUN if sharing.device.type == "cpu" else _shards.GPU_RUN
        for owners in deal(sizes, costs, ranks, limit):
            dealt = [_Dealt(blocks[number], owner, sharing) for number, owner in owners.items()]
            rounds.append(Round(rule, sharing, dealt))
    return rounds


def _blocks(
    rule: MatrixRule,
    group: Group,
    groups: Groups,
    chunk: DistributedDataParallel,
    shard_of: Mapping[int, Shard],
) -> Iterator[tuple[_Sharing, _Block]]:
    """Yield them in the buckets' order, in which any long stretch is spread evenly over the ranks."""
    for bucket in chunk.buckets:
        is_replicated = bucket.owners < comm.size(bucket.group)
        by_member = zip(*map(bucket.ranges_of, range(bucket.owners)), strict=True)
        for placed, spans in zip(bucket.members, by_member, strict=True):
            if groups.of(placed) is not group or not placed.tensor.numel():
                continue
            form = Form(rule, placed.sharding)
            tensor_group = chunk.pg_collection.tensor_parallel_group(placed.sharding)
            if form.is_cut and len(form.blocks) != comm.size(tensor_group):
                raise UserError(
                    f"{placed.key} is split over {len(form.blocks)} ranks, but the tensor-parallel group has "
                    f"{comm.size(tensor_group)}; give DistributedDataParallel the model's pg_collection."
                )
            dtype = rule.matrix_dtype(placed.tensor.dtype)
            sharing = _Sharing(bucket.group, tensor_group, is_replicated, dtype, placed.tensor.device)
            for start in range(0, placed.tensor.numel(), form.block_size):
                elements = range(start, start + form.block_size)
                yield sharing, _Block(form, elements, spans, shard_of.get(id(placed.tensor)))


class Round:
    """Some matrices that are transformed at the same time, each on one rank."""

    def __init__(self, rule: MatrixRule, sharing: _Sharing, dealt: Sequence[_Dealt]) -> None:
        self._rule, self._sharing = rule, sharing
        self._held = [block for block in dealt if block.run]
        """Those of which this rank updates some elements."""
        self._joined = [block for block in dealt if block.data_rank == comm.rank(sharing.data)]
        """Those that it has in one piece, on their way to the owner."""
        self._owned = [block for block in self._joined if block.tensor_rank == comm.rank(sharing.tensor)]

    def run(self, settings: Settings, step: int, divisor: float) -> None:
        """Move the weights along the transformed directions. Reusing one name frees each stage's tensors."""
        if self._sharing.is_replicated:
            tensors = self._directions(self._joined, settings, step, divisor)
        else:
            tensors = self._join_runs(self._directions(self._held, settings, step, divisor))
        if self._joined:
            tensors = self._join_blocks(tensors)
            tensors = transform(self._rule, [block.form for block in self._owned], tensors)
            tensors = self._return_blocks(tensors)
        if self._sharing.is_replicated:
            self._broadcast_and_move(tensors, settings["lr"])
        else:
            _move(self._held, self._return_runs(tensors), settings["lr"])

    def _directions(
        self, blocks: Sequence[_Dealt], settings: Settings, step: int, divisor: float
    ) -> list[Tensor]:
        if not blocks:
            return []
        batch = as_batch(_runs(blocks), step, divisor)
        return [run.to(self._sharing.dtype) for run in self._rule.directions(batch, settings)]

    def _join_runs(self, runs: Sequence[Tensor]) -> list[Tensor]:
        outgoing = [(block.data_rank, run) for block, run in zip(self._held, runs, strict=True)]
        incoming = [holder for block in self._joined for holder in block.holders.items()]
        arrived = iter(self._swap(outgoing, incoming, self._sharing.data))
        return [_concatenated(list(islice(arrived, len(block.holders)))) for block in self._joined]

    def _return_runs(self, results: Sequence[Tensor]) -> list[Tensor]:
        outgoing: list[tuple[int, Tensor]] = []
        for block, result in zip(self._joined, results, strict=True):
            outgoing += zip(block.holders, result.split(list(block.holders.values())), strict=True)
        lengths = (run.stop - run.start for _, run in _runs(self._held))
        incoming = [(block.data_rank, length) for block, length in zip(self._held, lengths, strict=True)]
        return self._swap(outgoing, incoming, self._sharing.data)

    def _join_blocks(self, directions: Sequence[Tensor]) -> list[Tensor]:
        group = self._sharing.tensor
        everyone, itself = range(comm.size(group)), [comm.rank(group)]
        outgoing = [
            (block.tensor_rank, direction)
            for block, direction in zip(self._joined, directions, strict=True)
            if block.form.is_cut or block.tensor_rank == comm.rank(group)
        ]
        forms = [block.form for block in self._owned]
        incoming = [
            (rank, form.block_size) for form in forms for rank in (everyone if form.is_cut else itself)
        ]
        arrived = iter(self._swap(outgoing, incoming, group))
        return [form.join(list(islice(arrived, len(form.blocks)))) for form in forms]

    def _return_blocks(self, results: Sequence[Tensor]) -> list[Tensor]:
        group = self._sharing.tensor
        outgoing = [
            (rank, block.form.block(result, rank))
            for block, result in zip(self._owned, results, strict=True)
            for rank in range(comm.size(group))
        ]
        incoming = [(block.tensor_rank, block.form.block_size) for block in self._joined]
        return self._swap(outgoing, incoming, group)

    def _broadcast_and_move(self, results: Sequence[Tensor], lr: float) -> None:
        """Take one owner's results at a time, so that memory does not grow with the replicas."""
        by_owner: dict[int, list[_Dealt]] = {}
        for block in self._held:
            by_owner.setdefault(block.data_rank, []).append(block)
        for owner, blocks in by_owner.items():
            sizes = [block.form.block_size for block in blocks]
            is_own = owner == comm.rank(self._sharing.data)
            flat = _concatenated(results) if is_own else self._empty(sum(sizes))
            comm.broadcast(flat, self._sharing.data, owner)
            _move(blocks, flat.split(sizes), lr)

    def _swap(
        self, outgoing: Sequence[tuple[int, Tensor]], incoming: Sequence[tuple[int, int]], group: comm.Group
    ) -> list[Tensor]:
        """Send (rank, tensor)s and receive (rank, size)s, which any two ranks list in the same order."""
        if comm.size(group) == 1:
            return [tensor for _, tensor in outgoing]
        sent, received = [0] * comm.size(group), [0] * comm.size(group)
        for rank, tensor in outgoing:
            sent[rank] += len(tensor)
        for rank, size in incoming:
            received[rank] += size
        by_rank = [tensor for _, tensor in sorted(outgoing, key=lambda message: message[0])]
        flat = comm.start_all_to_all(torch.cat([self._empty(0), *by_rank]), sent, received, group).wait()
        order = sorted(range(len(incoming)), key=lambda number: incoming[number][0])
        pieces = flat.split_with_sizes([incoming[number][1] for number in order])
        arrived = dict(zip(order, pieces, strict=True))
        return [arrived[number] for number in range(len(incoming))]

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=self._sharing.dtype, device=self._sharing.device)


def _move(blocks: Sequence[_Dealt], results: Sequence[Tensor], lr: float) -> None:
    for (shard, run), result in zip(_runs(blocks), results, strict=True):
        master = shard.master[run].add_(result, alpha=-lr)
        if shard.has_master_copy:
            shard.weight[run].copy_(master)


def _runs(blocks: Sequence[_Dealt]) -> list[tuple[Shard, slice]]:
    return [block.run for block in blocks if block.run]


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _concatenated(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
