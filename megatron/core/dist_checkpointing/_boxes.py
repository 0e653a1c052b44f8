"""A ShardedTensor as boxes of the whole tensor, each a view of its `data`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core.dist_checkpointing.mapping import ShardedTensor


class Box(NamedTuple):
    offset: tuple[int, ...]
    view: Tensor


def boxes(tensor: ShardedTensor) -> Iterator[Box]:
    """Cut the tensor into boxes. Padding lies in no box, and no box is empty."""
    _check(tensor)
    pieces = list(tensor.sharding.pieces())
    for corner, block in _local_blocks(tensor):
        for piece in pieces:
            offset, cut = [], []
            for whole, run, start, size in zip(piece.offset, piece.local, corner, block.shape, strict=True):
                low, high = max(run.start, start), min(run.stop, start + size)
                offset.append(whole + low - run.start)
                cut.append(slice(low - start, max(low, high) - start))
            if (view := block[tuple(cut)]).numel():
                yield Box(tuple(offset), view)


def _check(tensor: ShardedTensor) -> None:
    data, flat, local = tensor.data, tensor.flat_range, tensor.sharding.local_shape
    if not isinstance(data, Tensor) or data.layout != torch.strided or data.is_meta:
        raise UserError(f"{tensor.key} is not a dense tensor with storage")
    if flat and (flat.step != 1 or flat.start < 0 or flat.stop > math.prod(local)):
        raise UserError(f"{tensor.key}: {flat} is not a run of elements of a local tensor of shape {local}")
    expected = local if flat is None else (len(flat),)
    if data.shape != expected:
        raise UserError(f"{tensor.key} has shape {tuple(data.shape)}, but its sharding describes {expected}")


def _local_blocks(tensor: ShardedTensor) -> Iterator[Box]:
    """Cut `data` into boxes of the local tensor. A flat range of n dimensions is at most 2n - 1 of them."""
    data, flat, shape = tensor.data.detach(), tensor.flat_range, tensor.sharding.local_shape
    if flat is None:
        yield Box((0,) * len(shape), data)
    elif flat:
        done = 0
        for corner, sizes in _cover(shape, flat.start, flat.stop):
            yield Box(corner, data[done : done + math.prod(sizes)].view(sizes))
            done += math.prod(sizes)


def _cover(
    shape: tuple[int, ...], start: int, stop: int
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Yield the corner and sizes of each box of a flat range, in order: part row, whole rows, part row."""
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    first = min(-(-start // row) * row, stop)
    last = max(stop // row * row, first)
    for low, high in (start, first), (first, last), (last, stop):
        if high - low >= row:
            yield (low // row, *(0 for _ in shape[1:])), ((high - low) // row, *shape[1:])
        elif high > low:
            for corner, sizes in _cover(shape[1:], low % row, low % row + high - low):
                yield (low // row, *corner), (1, *sizes)
