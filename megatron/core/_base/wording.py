"""Phrases that messages share."""

from collections.abc import Sequence


def some(names: Sequence[object], most: int = 4) -> str:
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def rank_names(ranks: Sequence[int]) -> str:
    return some([f"rank {rank}" for rank in ranks])


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{1000 * seconds:.{2 if seconds < 0.01 else 0}f} ms"


def size(count: float) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:,.1f} {name}"
