"""Attention in C++, with keyed dropout. It stores no scores: backward computes them again."""

from typing import Any

import torch
from torch import Tensor

from megatron.core._base import rng
from megatron.core._kernels import _cpp
from megatron.core._kernels._attention_types import Attended, Heads, Settings, no_random_state

_LEAST_TASKS = 16
"""With fewer key heads in all, each one's queries are split. Fixed, so that threads change no result."""


def suits_cpp(heads: Heads, settings: Settings) -> bool:
    hidden = settings.visibility.hidden
    if hidden is not None and not (hidden.is_cpu and hidden.shape[1] == 1):
        return False
    return _cpp.takes(heads.query, heads.key, heads.value) and settings.scale > 0


def log_sum_exp(statistics: Tensor, scale: float) -> Tensor:
    peaks, shares = statistics
    return (peaks * scale - shares.log()).masked_fill(shares == 0, -torch.inf)


def statistics_of(log_sums: Tensor, scale: float) -> Tensor:
    """Undo `log_sum_exp`, for backward: with these as the peaks, the weights need no further factor."""
    return torch.stack([log_sums / scale, torch.ones_like(log_sums)])


class CppAttention:
    def __init__(self, least_queries: int = 64) -> None:
        """A task gets at least this many, as it has its own copy of the keys and of their gradient."""
        self._least_queries = least_queries

    def forward(self, heads: Heads, settings: Settings) -> Attended:
        queries, rows, count, _ = heads.query.shape
        output = heads.query.new_empty(queries, rows, count, heads.value.shape[3])
        statistics = output.new_empty(2, rows, count, queries, dtype=torch.float32)
        attended = Attended(output, statistics, no_random_state(output))
        _run("attention", heads, settings, attended, self._parts(heads))
        return attended

    def backward(self, heads: Heads, settings: Settings, attended: Attended, grad: Tensor) -> Heads:
        query, key, value = heads
        keys, rows, groups, _ = key.shape
        parts = self._parts(heads)
        dtype = key.dtype if parts == 1 else torch.float32
        d_query = query.new_empty(query.shape)
        d_key, d_value = (
            x.new_empty(keys, parts * rows, groups, x.shape[3], dtype=dtype) for x in (key, value)
        )
        gradients = tuple(_by_row_and_head(x) for x in (grad, d_query, d_key, d_value))
        _run("attention_backward", heads, settings, attended, parts, gradients)
        if parts > 1:
            d_key, d_value = (x.unflatten(1, (parts, rows)).sum(1).to(key.dtype) for x in (d_key, d_value))
        return Heads(d_query, d_key, d_value)

    def _parts(self, heads: Heads) -> int:
        queries, rows, count, _ = heads.query.shape
        return self.count_parts(queries, rows, count, heads.key.shape[2])

    def count_parts(self, queries: int, rows: int, heads: int, groups: int) -> int:
        """Count the parts into which each key head's queries are split."""
        most = heads // groups * queries // self._least_queries
        return max(1, min(_LEAST_TASKS // (rows * groups), most))


def _by_row_and_head(x: Tensor) -> tuple:
    return _cpp.strided(_cpp.with_contiguous_rows(x).permute(1, 2, 0, 3))


def _run(kernel: str, heads: Heads, settings: Settings, attended: Attended, parts: int, *more: Any) -> None:
    query, key, value = heads
    queries, rows, count, key_size = query.shape
    keys, _, groups, value_size = value.shape
    sizes = rows, count, queries, key_size, groups, keys, value_size, parts
    tensors = [_by_row_and_head(x) for x in (query, key, value, attended.output)]
    peaks, shares = attended.statistics.contiguous()

    firsts, ends = settings.visibility.key_ranges(queries, keys, query.device)
    key_ranges = firsts, ends, _row_stride(firsts)
    mask: tuple = None, 0
    if (hidden := settings.visibility.hidden) is not None:
        mask = hidden.mT.contiguous(), _row_stride(hidden)
    drops: tuple = None, None, 0, 1.0
    if (dropout := settings.dropout) is not None:
        addends = rng.addends((rows, count, queries, keys), dropout.key, *dropout.coordinates(rows, count))
        drops = *addends, rng.threshold(dropout.probability), 1 - dropout.probability

    # One flat tuple, in the order in which csrc/cpu/module.cpp reads it.
    described = *sizes, settings.scale, *tensors, peaks, shares, *key_ranges, *mask, drops
    _cpp.run(kernel, described, *more, workspace=_cpp.workspace_for("attention", keys, key_size, value_size))


def _row_stride(x: Tensor) -> int:
    """Return the stride of a contiguous tensor's rows. It is 0 for a single row, which serves all samples."""
    return 0 if len(x) == 1 else x.numel() // len(x)
