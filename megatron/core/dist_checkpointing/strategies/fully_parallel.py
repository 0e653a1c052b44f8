"""Accepted, with no effect: the first copy of a part writes it, and every copy reads it."""

from typing import Any

__all__ = ["FullyParallelLoadStrategyWrapper", "FullyParallelSaveStrategyWrapper"]


class FullyParallelSaveStrategyWrapper:
    """Wraps a strategy for `save`, with no effect."""

    def __init__(
        self, strategy: Any, parallelization_group: Any = None, do_cache_distribution: bool = False
    ) -> None:
        self.base_strategy = strategy


class FullyParallelLoadStrategyWrapper:
    """Wraps a strategy for `load`, with no effect."""

    def __init__(
        self,
        strategy: Any,
        parallelization_group: Any = None,
        do_cache_distribution: bool = False,
        exchange_algo: str = "broadcast",
    ) -> None:
        self.base_strategy = strategy
