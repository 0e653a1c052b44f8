"""Where a rank's tensor lies in the whole, layout-independent tensor.

Initialisation, gradient reduction, the gradient norm and checkpoints all read this one record.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Split:
    """Dimension `dim` is cut into `parts` equal parts along a mesh `axis`, and this rank has part `index`.

    With `segments` = 2, the two halves (gate rows and up rows) are cut separately and the rank holds its
    part of each, one after the other.
    """

    axis: str
    dim: int
    index: int
    parts: int
    segments: int = 1


@dataclass(frozen=True)
class Piece:
    """A box of the whole tensor: `tensor[local]` starts at `offset` there."""

    offset: tuple[int, ...]
    local: tuple[slice, ...]


@dataclass(frozen=True)
class Sharding:
    shape: tuple[int, ...]
    """Of the whole tensor, without padding."""
    splits: tuple[Split, ...] = ()
    padding_rows: int = 0
    """Rows added to dim 0 before it is split. They belong to no piece: zero, never stored."""
    is_expert: bool = False
    """Copies live on the `expt_dp` group rather than on `dp_cp`."""

    @property
    def local_shape(self) -> tuple[int, ...]:
        parts = {split.dim: split.parts for split in self.splits}
        return tuple(self._padded(dim) // parts.get(dim, 1) for dim in range(len(self.shape)))

    def pieces(self) -> Iterator[Piece]:
        """The boxes of the whole tensor that this rank holds."""
        for runs in itertools.product(*(self._runs(dim) for dim in range(len(self.shape)))):
            yield Piece(tuple(start for start, _ in runs), tuple(local for _, local in runs))

    def _padded(self, dim: int) -> int:
        return self.shape[dim] + (self.padding_rows if dim == 0 else 0)

    def _runs(self, dim: int) -> Iterator[tuple[int, slice]]:
        split = next((split for split in self.splits if split.dim == dim), Split("", dim, 0, 1))
        run = self._padded(dim) // (split.segments * split.parts)
        for segment in range(split.segments):
            start = (segment * split.parts + split.index) * run
            if (length := min(run, self.shape[dim] - start)) > 0:
                yield start, slice(segment * run, segment * run + length)


def named_shardings(root: nn.Module) -> Iterator[tuple[str, Tensor, Sharding]]:
    """Each parameter and persistent buffer under `root`, by state-dict name.

    A module lists its split tensors in a `_shardings` table; the rest are whole on every rank.
    """
    for name, tensor in root.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            owner, _, attribute = name.rpartition(".")
            table = getattr(root.get_submodule(owner), "_shardings", {})
            yield name, tensor, table.get(attribute) or Sharding(tuple(tensor.shape))
