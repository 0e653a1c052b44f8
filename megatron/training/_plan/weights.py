"""A model's layers and weights, read from its outline on the meta device, and the state that they need."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from math import prod
from typing import NamedTuple

from torch import nn

from megatron.core._base.sharding import Placed, Sharding, placed_tensors, stored_parameters
from megatron.core.distributed._buckets import BucketLayout, Entry, group_into_buckets
from megatron.core.models.gpt._builder import outline
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.optimizer._parameters import is_matrix


class Inventory:
    """Lists the whole weights, in any layout. Layers that are alike have one kind: the first's number."""

    def __init__(self, config: GPTConfig) -> None:
        self.model = outline(config)
        layers = self.model.decoder.layers
        self.of_layers = [_trained(layer) for layer in layers]
        kinds: dict[object, int] = {}
        self.kinds = tuple(
            kinds.setdefault((_make_of(layer), weights), number)
            for number, (layer, weights) in enumerate(zip(layers, self.of_layers, strict=True))
        )
        self.of_embedding = _trained(self.model.embedding)
        self.of_head = _trained(self.model, without=(self.model.embedding, layers))
        """All the others, which are on the last stage."""
        self.of_further_tokens = _trained(self.model.mtp) if self.model.mtp_process else ()

    @property
    def everything(self) -> list[Sharding]:
        return [*self.of_embedding, *(weight for layer in self.of_layers for weight in layer), *self.of_head]


def _make_of(layer: nn.Module) -> tuple[object, ...]:
    """Describe what a layer is made of.

    A part whose cost depends on more than its class and weights says on what, in `planned_kind`.
    """
    return tuple((type(part), getattr(part, "planned_kind", None)) for part in layer.modules())


def _trained(module: nn.Module, without: Sequence[nn.Module] = ()) -> tuple[Sharding, ...]:
    left_out = {id(weight) for part in without for weight in stored_parameters(part)}
    tensors = (placed for placed in placed_tensors(module) if id(placed.tensor) not in left_out)
    return tuple(_with_matrix_rows(placed) for placed in tensors if placed.tensor.requires_grad)


def _with_matrix_rows(placed: Placed) -> Sharding:
    """Give `matrix_rows` to every weight that a `MatrixRule` would take, fused or not, and to no other."""
    sharding = placed.sharding
    if not is_matrix(placed):
        return replace(sharding, matrix_rows=())
    return replace(sharding, matrix_rows=sharding.matrix_rows or (sharding.shape[-2],))


def count(weights: Sequence[Sharding], experts_only: bool = False) -> int:
    return sum(prod(weight.shape) for weight in weights if weight.is_expert or not experts_only)


class Weight(NamedTuple):
    """What the first rank of a pipeline stage holds of one tensor."""

    size: int
    unpadded: int
    is_expert: bool
    partial_over: frozenset[str]
    """The groups, beside the data-parallel one, that sum its gradient."""
    whole: Sharding

    @property
    def is_matrix(self) -> bool:
        return bool(self.whole.matrix_rows)


class Bucket(NamedTuple):
    size: int
    """With the gaps that align its members."""
    owned: int
    """The elements that the first rank of its group updates."""
    owned_of_matrices: int
    is_expert: bool
    unit: int | None
    """That it is sharded with, if it is."""
    owned_partial: Counter[str]
    """The owned elements whose gradient is summed over another group too, by that group."""

    @property
    def group(self) -> str:
        """Name the data-parallel group that reduces it."""
        return "expt_dp" if self.is_expert else "dp_cp"


def fill_buckets(
    weights: Sequence[Weight], target: int, owners: tuple[int, int], units: Sequence[int | None] = ()
) -> Iterator[Bucket]:
    """Fill them as `DistributedDataParallel` does. `owners` share each dense and each expert bucket."""
    entries = [
        Entry(weight.size, weight.is_expert, "embd" in weight.partial_over, unit=unit)
        for weight, unit in zip_longest(weights, units)
    ]
    for indices in group_into_buckets(entries, target):
        members = [weights[index] for index in indices]
        is_expert = members[0].is_expert
        layout = BucketLayout([member.size for member in members], owners[is_expert])
        spans = list(zip(layout.owned_ranges(0), members, strict=True))
        owned = [min(len(span), member.unpadded) for span, member in spans]
        of_matrices = sum(size for size, member in zip(owned, members, strict=True) if member.is_matrix)
        partial: Counter[str] = Counter()
        for span, member in spans:
            for group in member.partial_over:
                partial[group] += len(span)
        yield Bucket(layout.size, sum(owned), of_matrices, is_expert, entries[indices[0]].unit, partial)
