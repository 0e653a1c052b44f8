"""Sinkhorn's rounds, with the stopping test on the device.

A round sums over all tokens. One program can do that quickly for a small matrix, and then all rounds take one
launch. A large one is shared out, at one launch a round, and launches after the stop do no work.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.core._kernels._triton.common import between

_ONE_PROGRAM = 1 << 17
"""The most logits for which a round in one program takes about as long as a launch."""
_PROGRAMS = 128
_TILE = 4096
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def offsets(logits: Tensor, log_weight: Tensor, tol: float, max_iters: int) -> Tensor:
    """Return each expert's offset, then the rounds taken and the residual."""
    way = in_one_launch if logits.numel() <= _ONE_PROGRAM else round_by_round
    return way(logits.contiguous(), log_weight, float(tol), max_iters)


def in_one_launch(logits: Tensor, log_weight: Tensor, tol: float, max_iters: int) -> Tensor:
    state = logits.new_empty(logits.shape[1] + 2)
    _all_rounds[(1,)](logits, log_weight, len(logits), tol, max_iters, state, **_sizes(logits.shape[1]))
    return state


def round_by_round(logits: Tensor, log_weight: Tensor, tol: float, max_iters: int) -> Tensor:
    """Each launch reads one pair of buffers and writes the other, so no program waits for another."""
    tokens, experts = logits.shape
    sizes = _sizes(experts)
    programs = min(_PROGRAMS, triton.cdiv(tokens, sizes["ROWS"]))
    new, old = ((logits.new_empty(experts + 2), logits.new_empty(programs, experts)) for _ in range(2))
    for launch in range(max_iters + 1):
        new, old = old, new
        _one_round[(programs,)](logits, log_weight, tokens, tol, launch, *old, *new, **sizes)
    return new[0]


def _sizes(experts: int) -> dict[str, int]:
    columns = triton.next_power_of_2(experts)
    return {"EXPERTS": experts, "ROWS": max(_TILE // columns, 1), "COLUMNS": columns, "num_warps": 8}


@triton.jit
def _add_in_logs(peak, total, terms):
    """A running logsumexp down the columns."""
    higher = tl.maximum(peak, tl.max(terms, 0))
    return higher, total * tl.exp(peak - higher) + tl.sum(tl.exp(terms - higher[None, :]), 0)


@triton.jit
def _log_load(logits, log_weight, tokens, offset, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """The log of each expert's load from this program's tokens. A fair load over all tokens is 1."""
    expert = tl.arange(0, offset.shape[0])[None, :]
    peak, total = tl.full(offset.shape, _LOWEST, tl.float32), tl.full(offset.shape, 0, tl.float32)
    for first in between(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        token = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        x = tl.load(logits + token * EXPERTS + expert, (token < tokens) & (expert < EXPERTS), other=0)
        x = tl.where(expert < EXPERTS, x + offset[None, :], -float("inf"))
        x -= tl.max(x, 1)[:, None]
        weight = tl.load(log_weight + token, token < tokens, other=-float("inf"))
        peak, total = _add_in_logs(peak, total, x - tl.log(tl.sum(tl.exp(x), 1))[:, None] + weight)
    return peak + tl.log(total)


@triton.jit
def _corrected(offset, rounds, log_load, EXPERTS: tl.constexpr):
    excess = tl.where(tl.arange(0, offset.shape[0]) < EXPERTS, log_load, 0)
    return offset - excess, rounds + 1, tl.max(tl.abs(excess))


@triton.jit
def _start(COLUMNS: tl.constexpr):
    return (
        tl.full((COLUMNS,), 0, tl.float32),
        tl.full((), 0, tl.float32),
        tl.full((), float("inf"), tl.float32),
    )


@triton.jit
def _save(state, offset, rounds, residual, EXPERTS: tl.constexpr):
    expert = tl.arange(0, offset.shape[0])
    tl.store(state + expert, offset, expert < EXPERTS)
    tl.store(state + EXPERTS, rounds)
    tl.store(state + EXPERTS + 1, residual)


@triton.jit(do_not_specialize=["tokens", "max_iters"])
def _all_rounds(
    logits, log_weight, tokens, tol, max_iters, state,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    offset, rounds, residual = _start(COLUMNS)
    while (rounds < max_iters) & (residual >= tol):
        log_load = _log_load(logits, log_weight, tokens, offset, EXPERTS, ROWS)
        offset, rounds, residual = _corrected(offset, rounds, log_load, EXPERTS)
    _save(state, offset, rounds, residual, EXPERTS)


@triton.jit(do_not_specialize=["tokens", "launch"])
def _one_round(
    logits, log_weight, tokens, tol, launch, old_state, old_loads, state, loads,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Every program makes the same correction from the last launch's loads, then measures its own again."""
    expert = tl.arange(0, COLUMNS)
    offset, rounds, residual = _start(COLUMNS)
    if launch > 0:
        offset = tl.load(old_state + expert, expert < EXPERTS, other=0)
        rounds, residual = tl.load(old_state + EXPERTS), tl.load(old_state + EXPERTS + 1)
        if residual >= tol:
            peak, total = tl.full((COLUMNS,), _LOWEST, tl.float32), tl.full((COLUMNS,), 0, tl.float32)
            for first in between(0, tl.num_programs(0), ROWS):
                program = first + tl.arange(0, ROWS)[:, None]
                mask = (program < tl.num_programs(0)) & (expert[None, :] < EXPERTS)
                terms = tl.load(old_loads + program * EXPERTS + expert[None, :], mask, other=-float("inf"))
                peak, total = _add_in_logs(peak, total, terms)
            offset, rounds, residual = _corrected(offset, rounds, peak + tl.log(total), EXPERTS)
    if residual >= tol:
        log_load = _log_load(logits, log_weight, tokens, offset, EXPERTS, ROWS)
        tl.store(loads + tl.program_id(0) * EXPERTS + expert, log_load, expert < EXPERTS)
    if tl.program_id(0) == 0:
        _save(state, offset, rounds, residual, EXPERTS)
