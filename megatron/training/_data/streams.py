"""Where a run stands in each of its data sets, so that the next mix can go on from there."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from megatron.core._base.errors import UserError
from megatron.core.datasets._native import index_helpers
from megatron.core.datasets.blended_dataset import BlendedDataset

LEAST_BYTES_OF_A_FILE = 1 << 13
"""That its checksum covers."""


class Part(NamedTuple):
    """The items from `first` to `end` of a data set that is built for `samples` samples with `seed`."""

    samples: int | None
    seed: int
    first: int
    end: int


class Stream:
    """The samples of one data set: those of several of its orders, one after the other."""

    def __init__(self, orders: Sequence[Any], firsts: Sequence[int]) -> None:
        self.orders = orders
        self.parts = [
            Part(order.num_samples, order.config.random_seed, first, len(order))
            for order, first in zip(orders, firsts, strict=True)
        ]
        self.dataset, self.dataset_path = orders[0].dataset, orders[0].dataset_path
        self.index_split = orders[0].index_split

    def __len__(self) -> int:
        return _length(self.parts)

    def __getitem__(self, number: int) -> Any:
        for order, part in zip(self.orders, self.parts, strict=True):
            if part.first + number < part.end:
                return order[part.first + number]
            number -= part.end - part.first
        raise IndexError(number)


def members(dataset: Any) -> list[Any]:
    if isinstance(dataset, list):
        return dataset
    return list(dataset.datasets) if isinstance(dataset, BlendedDataset) else [dataset]


def of(member: Any) -> Stream:
    return member if isinstance(member, Stream) else Stream([member], [0])


def lengthened(datasets: Sequence[Any]) -> Any:
    """Join the same data, built for several sizes. A member's sample n comes from the first that has as many.

    A longer blend takes from its members in the same turns.
    """
    streams = []
    for orders in zip(*map(members, datasets), strict=True):
        firsts, reached = [], 0
        for order in orders:
            firsts.append(min(reached, len(order)))
            reached = max(reached, len(order))
        streams.append(Stream(orders, firsts))
    return _with_members(max(datasets, key=len), streams)


def _with_members(dataset: Any, streams: Sequence[Stream]) -> Any:
    if not isinstance(dataset, BlendedDataset):
        return streams[0]
    blend = copy.copy(dataset)
    blend.datasets = streams
    return blend


def _length(parts: Sequence[Part]) -> int:
    return sum(part.end - part.first for part in parts)


class Place(NamedTuple):
    """How far a data set has been read."""

    cut: list[int]
    """What makes samples of it: their length, its first sequence, and the number of its sequences."""
    parts: list[Part] | None
    """What is left. None: it was read in an order that does not tell."""


def _cut(member: Any) -> list[int]:
    return [member.config.sequence_length, int(member.indices[:1].sum()), len(member.indices)]


def checksum(source: Any, budget: int) -> str:
    """Identify a member's file by about `budget` bytes of it. Mock data has no file."""
    return source.checksum(budget) if hasattr(source, "checksum") else ""


def names(dataset: Any) -> list[str]:
    """Name each member by its content, or else its path. A file that is in the blend twice counts as two."""
    seen, found = Counter[str](), []
    for member in members(dataset):
        name = checksum(member.dataset, LEAST_BYTES_OF_A_FILE) or str(member.dataset_path)
        seen[name] += 1
        found.append(f"{name} {seen[name]}")
    return found


def record(
    dataset: Any, named: Sequence[str], earlier: Mapping[str, Place], in_order: bool
) -> dict[str, Any]:
    """Describe the start of a phase that reads `dataset`. Sets that it lacks keep their `earlier` places."""
    places = dict(earlier)
    for name, stream in zip(named, map(of, members(dataset)), strict=True):
        places[name] = Place(_cut(stream.orders[0]), stream.parts if in_order else None)
    is_blend = isinstance(dataset, BlendedDataset)
    return {
        "members": list(named),
        "weights": list(dataset.shares) if is_blend else None,
        "limits": dataset.limits.tolist() if is_blend else None,
        "places": {name: [cut, parts and list(map(list, parts))] for name, (cut, parts) in places.items()},
    }


def places(recorded: Mapping[str, Any], used: int = 0) -> dict[str, Place]:
    """Find each set's place once `used` samples of the recorded phase have been read."""
    found = {
        name: Place(cut, parts and [Part(*part) for part in parts])
        for name, (cut, parts) in recorded["places"].items()
    }
    if not used or any(found[name].parts is None for name in recorded["members"]):
        return found
    taken = [used]
    if recorded["weights"]:
        weights, limits = np.array(recorded["weights"]), np.array(recorded["limits"], np.int64)
        taken = index_helpers().blend_order(weights, limits, min(used, int(limits.sum())))[2].tolist()
    for name, count in zip(recorded["members"], taken, strict=True):
        cut, parts = found[name]
        found[name] = Place(cut, list(_after(parts or [], count)))
    return found


def _after(parts: Sequence[Part], count: int) -> Iterator[Part]:
    """Leave out the first `count` samples. The last part stays, even if nothing is left of it."""
    for number, part in enumerate(parts, 1):
        skipped = min(count, part.end - part.first)
        count -= skipped
        if part.first + skipped < part.end or number == len(parts):
            yield part._replace(first=part.first + skipped)


def obstacles(
    dataset: Any, named: Sequence[str], earlier: Mapping[str, Place], in_order: bool
) -> dict[str, str]:
    """Say, by name, why members that have been read before cannot go on from their places."""
    found = {}
    for name, member in zip(named, members(dataset), strict=True):
        if name not in earlier:
            continue
        if not in_order or earlier[name].parts is None:
            cause = "--dataloader-type cyclic keeps no place in it"
        elif earlier[name].cut != _cut(member):
            cause = "--seq-length or its share in --split was another"
        else:
            continue
        found[name] = f"{member.dataset_path or 'The mock data'} has been read before, but {cause}."
    return found


def going_on(dataset: Any, size: int, named: Sequence[str], earlier: Mapping[str, Place]) -> Any:
    """Let the members of `dataset`, which was built for `size` samples, begin at their `earlier` places."""
    if not earlier.keys() & set(named):
        return dataset
    fresh = members(dataset)
    is_blend = isinstance(dataset, BlendedDataset)
    is_read_once = is_blend and fresh[0].num_samples is None
    if is_read_once:
        needs = [0] * len(fresh)
    elif is_blend:
        needs = dataset.counts.tolist()
    else:
        needs = [size]
    streams = [
        _stream(member, earlier[name].parts or [], needed) if name in earlier else of(member)
        for name, member, needed in zip(named, fresh, needs, strict=True)
    ]
    if not is_read_once:
        return _with_members(dataset, streams)
    left = [min(len(stream), len(member)) for stream, member in zip(streams, fresh, strict=True)]
    if not any(left):
        raise UserError(
            "Earlier phases have read all of the data. Give each path a weight so that it repeats."
        )
    return BlendedDataset(streams, left, None, dataset.config)


def _stream(member: Any, parts: Sequence[Part], needed: int) -> Stream:
    """Finish the epochs that were begun. Further ones are shuffled anew."""
    orders = [_built(member, part.samples, part.seed) for part in parts]
    firsts = [part.first for part in parts]
    if (missing := needed - _length(parts)) > 0:
        orders.append(_built(member, missing, (parts[-1].seed + 1) % 2**32))
        firsts.append(0)
    return Stream(orders, firsts)


def _built(member: Any, samples: int | None, seed: int) -> Any:
    if (samples, seed) == (member.num_samples, member.config.random_seed):
        return member
    config = copy.copy(member.config)
    config.random_seed = seed
    return type(member)(
        member.dataset, member.dataset_path, member.indices, samples, member.index_split, config
    )
