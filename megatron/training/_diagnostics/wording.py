"""Phrases that the findings share."""

from collections.abc import Sequence

_NAMED = 4


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")


def rank_names(ranks: Sequence[int]) -> str:
    return some([f"rank {rank}" for rank in ranks])


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{1000 * seconds:.{2 if seconds < 0.01 else 0}f} ms"


def size(count: float) -> str:
    unit, name = next(
        pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= pair[0] or pair[0] == 1e3
    )
    return f"{count / unit:,.1f} {name}"
