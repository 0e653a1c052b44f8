"""Seeding and recomputation.

Our own modules use keyed randomness and need only the seed. The tracker serves users' modules that draw
from torch's generator inside a tensor-parallel region.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from megatron.core import parallel_state
from megatron.core._base import hardware, rng
from megatron.core._base.errors import UserError
from megatron.core._step import microbatches

__all__ = ["CudaRNGStatesTracker", "checkpoint", "get_cuda_rng_tracker", "model_parallel_cuda_manual_seed"]


class CudaRNGStatesTracker:
    """Keeps named random streams for the device that this process computes on, GPU or CPU."""

    def __init__(self) -> None:
        self._states: dict[str, Tensor] = {}

    def is_initialized(self) -> bool:
        return bool(self._states)

    def reset(self) -> None:
        self._states = {}

    def get_states(self) -> dict[str, Tensor]:
        return dict(self._states)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self._states = dict(states)

    def add(self, name: str, seed: int) -> None:
        if name in self._states:
            raise UserError(f"The random stream {name!r} exists already; choose another name.")
        self._states[name] = torch.Generator(hardware.accelerator()).manual_seed(seed).get_state()

    @contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Let torch's generator continue the named stream inside the block."""
        if name not in self._states:
            raise UserError(
                f"There is no random stream {name!r}; call model_parallel_cuda_manual_seed first."
            )
        with rng.borrowed_generator(hardware.accelerator()) as generator:
            generator.set_state(self._states[name])
            yield
            self._states[name] = generator.get_state()


_tracker = CudaRNGStatesTracker()


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    """Return this process's named random streams, which `model_parallel_cuda_manual_seed` starts."""
    return _tracker


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seed the weights and dropout of modules built from now on. Torch's own generator is left alone.

    Give every rank the same seed: layers, shards and experts differ by their global coordinates.
    """
    rng.set_seed(seed)
    _tracker.reset()
    _tracker.add("data-parallel-rng", seed)
    tp_rank = parallel_state.get_tensor_model_parallel_rank()
    ep_rank = parallel_state.get_expert_model_parallel_rank()
    etp_rank = parallel_state.get_expert_tensor_parallel_rank()
    _tracker.add("model-parallel-rng", seed + 2718 + tp_rank)
    _tracker.add("expert-parallel-rng", seed + 1024 + 100 * ep_rank + etp_rank)


def checkpoint(function: Callable[..., Any], distribute_saved_activations: bool, *args: Any) -> Any:
    """Call `function(*args)` now, and again in backward with the same randomness, to save memory.

    `distribute_saved_activations` has no effect; sequence parallelism saves the same memory.
    """
    if not torch.is_grad_enabled():
        return function(*args)
    if torch.compiler.is_compiling():  # The compiler repeats the traced operations, not the Python.
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)
    microbatch, streams = microbatches.current(), _tracker.get_states()
    decisions = microbatches.Decisions()

    def run(*inputs: Any) -> Any:
        with microbatch.active(), decisions.kept():
            if not microbatches.is_recomputing():
                return function(*inputs)
            with _streams_at(streams), microbatches.recomputing():
                return function(*inputs)

    return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False)


@contextmanager
def _streams_at(states: dict[str, Tensor]) -> Iterator[None]:
    latest = _tracker.get_states()
    _tracker.set_states(states)
    try:
        yield
    finally:
        _tracker.set_states(latest)
