"""Parameters whose starting values are the same in every layout."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from megatron.core._base import hardware, rng, valueless
from megatron.core._base.sharding import Sharding
from megatron.core._kernels._cpp import on_huge_pages
from megatron.core._kernels.normal import normal

InitMethod = Callable[[Tensor], Any]
_BLOCK_ELEMENTS = {"cpu": 2**18, "cuda": 2**24}
_defers = ContextVar("defers", default=False)


@dataclass(frozen=True)
class Normal:
    """An init method that each rank can evaluate for its own part of a tensor alone."""

    std: float

    def __call__(self, tensor: Tensor) -> Tensor:
        return nn.init.normal_(tensor, std=self.std)


class _Settings(Protocol):
    params_dtype: torch.dtype
    use_cpu_initialization: bool
    perform_initialization: bool


def add_parameter(
    module: nn.Module,
    name: str,
    sharding: Sharding,
    init: InitMethod | float,
    config: _Settings,
    label: str = "",
) -> nn.Parameter:
    """Create this rank's part of a parameter, and record its sharding in the module's table.

    A number as `init` is a constant. `label` names the weight for its random key.
    """
    device = hardware.for_new_weights(config.use_cpu_initialization)
    dtype = config.params_dtype
    key = rng.new_key(label or name) if callable(init) else 0
    is_drawn = config.perform_initialization and device.type != "meta"

    def values() -> Tensor:
        weight = torch.empty(sharding.local_shape, dtype=dtype, device=device)
        on_huge_pages(weight).fill_(0.0 if callable(init) else init)
        if callable(init) and is_drawn:
            _fill(weight, sharding, init, key)
        return weight

    if _defers.get() and isinstance(init, Normal) and device.type != "meta":
        parameter = valueless.without_values(
            sharding.local_shape, dtype, device, lambda weight: valueless.give_values(weight, values())
        )
    else:
        parameter = nn.Parameter(values())
    vars(module).setdefault("_shardings", {})[name] = sharding
    vars(parameter).update(_megatron_attributes(sharding))
    return parameter


@contextmanager
def deferred_values() -> Iterator[None]:
    """Parameters that are made inside get their values when first read. A user's init method runs at once."""
    token = _defers.set(True)
    try:
        yield
    finally:
        _defers.reset(token)


@contextmanager
def seeded_by_place(label: str) -> Iterator[None]:
    """Start torch's generators from the seed and the scope, so that plain modules ignore the layout."""
    key = rng.new_key(label)
    device = hardware.for_new_weights(use_cpu_initialization=False)
    with ExitStack() as stack:
        stack.enter_context(rng.seeded(torch.device("cpu"), key))
        if device.type == "cuda":
            stack.enter_context(rng.seeded(hardware.with_index(device), key))
        yield


def _megatron_attributes(sharding: Sharding) -> dict[str, Any]:
    """Return what other trainers read off a Megatron parameter."""
    split = next((split for split in sharding.splits if split.axis in ("tp", "expt_tp")), None)
    return {
        "tensor_model_parallel": split is not None,
        "partition_dim": split.dim if split else -1,
        "partition_stride": split.segments if split and isinstance(split.segments, int) else 1,
        "sequence_parallel": "tp" in sharding.partial_over,
        "allreduce": not sharding.is_expert,
        "shared": sharding.copy_of is not None,
    }


def _fill(weight: Tensor, sharding: Sharding, init: InitMethod, key: int) -> None:
    for piece in sharding.pieces():
        part = weight[piece.local]
        if isinstance(init, Normal):
            for block, offset in _blocks(part, piece.offset):
                values = normal(key, offset, block.shape, block.device).mul_(init.std)
                block.copy_(values.float())  # So that a float64 model starts from the same weights.
        elif sharding.is_expert:
            for expert, matrix in enumerate(part, piece.offset[0]):
                whole = _whole(sharding.shape[1:], init, rng.derive_key(key, expert))
                matrix.copy_(whole[piece.in_whole[1:]])
        else:
            part.copy_(_whole(sharding.shape, init, key)[piece.in_whole])


def _blocks(part: Tensor, offset: tuple[int, ...]) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
    """Yield views of `part` small enough for the hash's temporaries to stay in cache."""
    if part.numel() <= _BLOCK_ELEMENTS.get(part.device.type, math.inf):
        yield part, offset
        return
    dim = next(dim for dim, length in enumerate(part.shape) if length > 1)
    first, second = part.chunk(2, dim)
    yield from _blocks(first, offset)
    second_offset = list(offset)
    second_offset[dim] += first.shape[dim]
    yield from _blocks(second, tuple(second_offset))


def _whole(shape: tuple[int, ...], init: InitMethod, key: int) -> Tensor:
    """Run a user's init method, which only works on the whole matrix."""
    whole = torch.zeros(shape, dtype=torch.float32, device="cpu")
    with rng.seeded(whole.device, key):
        init(whole)
    return whole
