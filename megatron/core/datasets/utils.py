"""Splits, blend lists and the compiled index helpers."""

from collections.abc import Sequence
from enum import Enum

import numpy as np

from megatron.core.datasets._native import index_helpers

__all__ = ["Split", "compile_helpers", "get_blend_from_list", "normalize"]


class Split(Enum):
    train = 0
    valid = 1
    test = 2


def compile_helpers() -> None:
    """Check that the index helpers load. They are compiled when the package is installed."""
    index_helpers()


def normalize(weights: Sequence[float]) -> list[float]:
    """Scale `weights` to add up to 1, in float64."""
    values = np.asarray(weights, np.float64)
    return (values / values.sum()).tolist()


def get_blend_from_list(blend: Sequence[str] | None) -> tuple[list[str], list[float] | None] | None:
    """Read the words of `--data-path`, either weight and prefix pairs or prefixes alone."""
    if blend is None:
        return None
    words = [str(word).strip() for word in blend]
    if len(words) % 2:
        return words, None
    try:
        return words[1::2], [float(word) for word in words[::2]]
    except ValueError:
        return words, None
