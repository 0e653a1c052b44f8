"""Where a rank's tensor lies in the whole, layout-independent tensor.

Initialisation, gradient reduction, the gradient norm and checkpoints all read this one record.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

_USUAL_PADDING, _WIDEST_PADDING = 128, 1024
"""Megatron pads a vocabulary to a multiple of 128 x TP."""


@dataclass(frozen=True)
class Split:
    """Dimension `dim` is cut into `parts` equal parts along a mesh `axis`, and this rank has part `index`.

    With `segments` = 2, the two halves (gate rows and up rows) are cut separately and the rank holds its
    part of each, one after the other. Unequal segments are given by their lengths.
    """

    axis: str
    dim: int
    index: int
    parts: int
    segments: int | tuple[int, ...] = 1

    def lengths(self, whole: int) -> tuple[int, ...]:
        """Give the length of each segment, in a dimension of `whole`."""
        if isinstance(self.segments, tuple):
            return self.segments
        return (whole // self.segments,) * self.segments


@dataclass(frozen=True)
class Piece:
    """A box of the whole tensor: `tensor[local]` starts at `offset` there."""

    offset: tuple[int, ...]
    local: tuple[slice, ...]

    @property
    def in_whole(self) -> tuple[slice, ...]:
        return tuple(
            slice(start, start + run.stop - run.start)
            for start, run in zip(self.offset, self.local, strict=True)
        )


@dataclass(frozen=True)
class Sharding:
    shape: tuple[int, ...]
    """Of the whole tensor, without padding."""
    splits: tuple[Split, ...] = ()
    padding_rows: int = 0
    """Rows added to dim 0 before it is split. They belong to no piece: zero, never stored."""
    is_vocabulary: bool = False
    """A checkpoint may be padded otherwise. Rows that it lacks are loaded as zero."""
    takes_any_rows: bool = False
    """Whoever loads this vocabulary has compared the tokenizers."""
    is_optional: bool = False
    """It is loaded as zero from a checkpoint that lacks it."""
    is_expert: bool = False
    """Copies live on the `expt_dp` group rather than on `dp_cp`."""
    partial_over: tuple[str, ...] = ()
    """Groups, beside the data-parallel one, over which the gradient is only a partial sum."""
    copy_of: str | None = None
    """The key of the tensor on another pipeline stage that this one is tied to."""
    matrix_rows: tuple[int, ...] = ()
    """The weight fuses several matrices, which take turns to give it this many rows each."""

    @property
    def local_shape(self) -> tuple[int, ...]:
        parts = {split.dim: split.parts for split in self.splits}
        return tuple(self._padded(dim) // parts.get(dim, 1) for dim in range(len(self.shape)))

    def pieces(self) -> Iterator[Piece]:
        """Yield the boxes of the whole tensor that this rank holds."""
        for runs in itertools.product(*(self._runs(dim) for dim in range(len(self.shape)))):
            yield Piece(tuple(start for start, _ in runs), tuple(local for _, local in runs))

    def is_whole(self, tensor: Tensor) -> bool:
        """Say whether `tensor` has the whole shape. A padded vocabulary may come with any padding."""
        if self.padding_rows and tensor.ndim == len(self.shape):
            return tensor[: self.shape[0]].shape == self.shape
        return tensor.shape == self.shape

    def takes_rows(self, stored: int) -> bool:
        """Say whether a vocabulary of `stored` rows can differ from this one by padding alone."""
        rows = self.shape[0]
        unit = _USUAL_PADDING * max((split.parts for split in self.splits), default=1)
        if self.takes_any_rows or stored == rows:
            return True
        if stored < rows:
            return rows == -(-stored // unit) * unit
        return self.padding_rows > 0 and stored < rows + max(self.padding_rows + 1, _WIDEST_PADDING)

    def local_part(self, whole: Tensor) -> Tensor:
        """Return what this rank holds of `whole`."""
        local = whole.new_zeros(self.local_shape)
        for piece in self.pieces():
            local[piece.local] = whole[piece.in_whole]
        return local

    def _padded(self, dim: int) -> int:
        return self.shape[dim] + (self.padding_rows if dim == 0 else 0)

    def _runs(self, dim: int) -> Iterator[tuple[int, slice]]:
        """Yield each run of `dim` that this rank holds: its start in the whole, and its local slice."""
        unsplit = Split("", dim, index=0, parts=1)
        split = next((split for split in self.splits if split.dim == dim), unsplit)
        held = 0
        for segment in split.lengths(self._padded(dim)):
            run = segment // split.parts
            start = held * split.parts + split.index * run
            if (length := min(run, self.shape[dim] - start)) > 0:
                yield start, slice(held, held + length)
            held += run


@dataclass(frozen=True)
class Placed:
    """One of a model's tensors, with its place in the whole model."""

    name: str
    """In this rank's state dict under the local spec. `load_state_dict` takes it under any."""
    key: str
    """The same in every layout: layers are numbered across the pipeline."""
    tensor: Tensor
    sharding: Sharding
    is_torch_embedding: bool = False
    """It is the table of an `nn.Embedding`."""


class StoredTensors(OrderedDict[str, Any]):
    """As the destination of `state_dict`, it gets tensors as they are stored, whatever names a spec shows."""

    def __init__(self, must_be_complete: bool) -> None:
        super().__init__()
        self.must_be_complete = must_be_complete
        self.stood_for: set[int] = set()
        """The ids of parameters that are only views of stored ones."""


def declare_matrices(linear: nn.Module, rows: tuple[int, ...]) -> None:
    """State that the layer's `weight` fuses several matrices, for update rules that work on whole ones.

    Its first `rows[0]` rows belong to the first, the next `rows[1]` to the second, and so on. That repeats
    to the end of the whole weight, however it is split. A user's layer without a `weight` is left alone.
    """
    weight = dict(linear.named_parameters(recurse=False)).get("weight")
    if weight is not None:
        shardings = vars(linear).setdefault("_shardings", {})
        sharding = shardings.get("weight") or Sharding(tuple(weight.shape))
        shardings["weight"] = replace(sharding, matrix_rows=rows)


def placed_tensors(root: nn.Module, must_be_complete: bool = True) -> Iterator[Placed]:
    """Yield each parameter and persistent buffer under `root`, once, as it is stored.

    A module lists its split tensors in a `_shardings` table; the rest are whole on every rank. Its
    `_key`, if it has one, replaces its own name in keys. A stack of experts whose rows the caller has given
    other memory is an error, or without `must_be_complete` is left out.
    """
    stored = StoredTensors(must_be_complete)
    tensors = root.state_dict(destination=stored, keep_vars=True)
    seen = stored.stood_for
    tables = {id(module.weight) for module in root.modules() if isinstance(module, nn.Embedding)}
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and id(tensor) not in seen:
            seen.add(id(tensor))
            *path, attribute = name.split(".")
            owner, key = root, []
            for part in path:
                owner = getattr(owner, part)
                key.append(vars(owner).get("_key", part))
            sharding = vars(owner).get("_shardings", {}).get(attribute) or Sharding(tuple(tensor.shape))
            whole_key = sharding.copy_of or ".".join([*key, attribute])
            yield Placed(name, whole_key, tensor, sharding, id(tensor) in tables)


def stored_parameters(root: nn.Module) -> list[nn.Parameter]:
    """List the parameters under `root`, with each stack of experts in place of its rows."""
    return [placed.tensor for placed in placed_tensors(root) if isinstance(placed.tensor, nn.Parameter)]
