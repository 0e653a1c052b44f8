"""Keyed randomness: every value is a hash of a key and of global coordinates.

Nothing depends on the rank, on call order or on torch's generators, so all layouts draw the same
weights and masks, and there is no state to save. Only a lone process without a seed takes its keys from
torch. Changing the hash changes every run's results.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor

DEFAULT_SEED = 1234
_SEED_AT_IMPORT = torch.initial_seed()


@dataclass
class _Scope:
    seed: int | None
    """None until Megatron's seed is set."""
    name: str = ""
    issued: Counter[str] = field(default_factory=Counter)
    borrowed_seed: int | None = None
    """Of the root: torch's seed, if the last key followed that."""


_root = _Scope(None)
_scope: ContextVar[_Scope] = ContextVar("scope", default=_root)


def set_seed(seed: int) -> None:
    """Seed the modules built from now on."""
    _root.seed = seed
    _root.issued.clear()


def seed() -> int:
    """Return Megatron's seed, or else torch's. Ranks that have neither must not each take a random one."""
    if _root.seed is not None:
        return _root.seed
    of_the_scope = _scope.get().seed
    if of_the_scope is not None:  # Torch's may be another one by now, for plain modules.
        return of_the_scope
    is_random = torch.initial_seed() == _SEED_AT_IMPORT and _SEED_AT_IMPORT >= 2**32
    return DEFAULT_SEED if is_random and _has_other_ranks() else torch.initial_seed()


def borrowed_seed() -> int | None:
    """Return the seed that the latest module took from torch, or None if it had Megatron's."""
    return _root.borrowed_seed


def _has_other_ranks() -> bool:
    return torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Make the keys issued inside depend on `name` and the seed, not on what else this rank has built."""
    token = _scope.set(_Scope(seed(), name))
    try:
        yield
    finally:
        _scope.reset(token)


def new_key(label: str) -> int:
    """Issue a key for one weight or one dropout site. Each request in a scope gets a different one."""
    current = _scope.get()
    if current.seed is None and not _has_other_ranks():
        return derive_key(int(torch.randint(2**62, (), device="cpu")), label)
    own_seed = seed() if current.seed is None else current.seed
    borrowed = own_seed if _root.seed is None else None
    if borrowed != _root.borrowed_seed:  # A new seed of torch's starts afresh, as one of Megatron's does.
        _root.borrowed_seed = borrowed
        _root.issued.clear()
    current.issued[label] += 1
    return derive_key(own_seed, current.name, label, current.issued[label])


def derive_key(*parts: int | str) -> int:
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def grid(origin: Sequence[int], shape: Sequence[int], device: torch.device) -> list[Tensor]:
    """Return the coordinates of a box of `shape` at `origin`: a broadcastable tensor for each dimension."""
    coordinates = []
    for dim, (start, length) in enumerate(zip(origin, shape, strict=True)):
        later_dims = (1,) * (len(shape) - dim - 1)
        coordinates.append(torch.arange(start, start + length, device=device).view(-1, *later_dims))
    return coordinates


def bits(key: int | Tensor, *coordinates: Tensor) -> Tensor:
    """Draw 64 random bits, as int64, at each point of the broadcast `coordinates`.

    Coordinate c selects output c of the SplitMix64 stream seeded by the key and the earlier coordinates.
    """
    for coordinate in coordinates:
        key = _mix(_steps(coordinate) + key)
    assert isinstance(key, Tensor)
    return key


def addends(shape: Sequence[int], key: int | Tensor, *coordinates: Tensor) -> tuple[Tensor, Tensor]:
    """Return a number for each row and each column, which a kernel adds and mixes to finish `bits`.

    The last coordinate varies along the last dimension of `shape` only, and the others do not vary along it.
    """
    *of_rows, of_columns = coordinates
    rows = bits(key, *of_rows) if of_rows else of_columns.new_zeros(()) + key
    return rows.expand(*shape[:-1], 1).contiguous(), _steps(of_columns).expand(shape[-1]).contiguous()


def bernoulli(probability: float, key: int | Tensor, *coordinates: Tensor) -> Tensor:
    return bits(key, *coordinates) < threshold(probability)


def threshold(probability: float) -> int:
    """Return what `bits` fall below with this probability."""
    return min(int(probability * 2**64) - 2**63, 2**63 - 1)


def symmetric(key: int | Tensor, *coordinates: Tensor) -> Tensor:
    """Draw uniform float64 values in the open interval (-1, 1)."""
    return (bits(key, *coordinates) >> 11).double().add_(0.5).mul_(2.0**-52)


def normal(key: int | Tensor, *coordinates: Tensor) -> Tensor:
    """Draw standard normal float64 values."""
    return to_normal(symmetric(key, *coordinates))


def to_normal(uniform: Tensor) -> Tensor:
    """Turn the values of `symmetric` into normal ones, in place."""
    return uniform.erfinv_().mul_(math.sqrt(2))


@contextmanager
def borrowed_generator(device: torch.device) -> Iterator[torch.Generator]:
    """Borrow torch's generator, for code that can draw from no other. Its state is put back afterwards."""
    is_cuda = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index or 0] if is_cuda else torch.default_generator
    state = generator.get_state()
    try:
        yield generator
    finally:
        generator.set_state(state)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Start torch's generator from `seed`, for the block only."""
    with borrowed_generator(device) as generator:
        generator.manual_seed(seed)
        yield


def _signed(value: int) -> int:
    return value - 2**64


def _steps(coordinate: Tensor) -> Tensor:
    return (coordinate + 1) * _signed(0x9E3779B97F4A7C15)


def _mix(state: Tensor) -> Tensor:
    _xor_shift(state, 30).mul_(_signed(0xBF58476D1CE4E5B9))
    _xor_shift(state, 27).mul_(_signed(0x94D049BB133111EB))
    return _xor_shift(state, 31)


def _xor_shift(state: Tensor, shift: int) -> Tensor:
    # The mask turns int64's arithmetic shift into a logical one.
    return state.bitwise_xor_((state >> shift).bitwise_and_(2 ** (64 - shift) - 1))
