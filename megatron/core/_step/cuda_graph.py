"""Capturing a function's kernels as a CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from megatron.core._base import phases

T = TypeVar("T")


def capture(work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
    """Run the Python of `work`, but none of its kernels. Each replay fills the tensors that it returned.

    `work` must have run once already, so that its kernels are compiled and its communicators exist.
    """
    gc.collect()  # Freeing an earlier graph in the middle of a capture would spoil it.
    graph = torch.cuda.CUDAGraph()
    with (
        phases.suspended(),
        torch.cuda.stream(torch.cuda.current_stream()),  # Torch stays on its own stream if a capture fails.
        torch.cuda.graph(graph, capture_error_mode="thread_local"),  # The loader's thread pins memory.
        _no_waiting(),
    ):
        result = work()
    return graph, result


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Torch then refuses a read from the device before CUDA hears of it, so the capture ends cleanly."""
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)
