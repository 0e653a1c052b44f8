"""The router after its logits: one kernel for the choices and sums, one for the losses, and one back.

A program holds some tokens of one sequence, with all their experts. Of equal scores the lowest expert wins.
NaN beats every number, as in torch, so it reaches the weights while the choices stay valid.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.core._kernels._triton.common import between, read, write
from megatron.core._kernels.router import Rule

_TILE = 1024
_INFINITY = tl.constexpr(float("inf"))
_TINY = tl.constexpr(1e-20)


def _tiles(logits: Tensor, rule: Rule, columns: int) -> tuple[int, dict[str, Any]]:
    """Return the number of blocks in a sequence, and the constants that both directions share."""
    rows = max(_TILE // max(columns, 8), 1)
    return triton.cdiv(len(logits), rows), {
        "EXPERTS": logits.shape[2],
        "TOPK": rule.topk,
        "SIGMOID": rule.score == "sigmoid",
        "PRE_SOFTMAX": rule.pre_softmax,
        "ROWS": rows,
        "COLUMNS": columns,
        "num_warps": 4 if columns <= _TILE else 8,
    }


def route(
    logits: Tensor, bias: Tensor | None, padding: Tensor | None, rule: Rule, with_sums: bool
) -> tuple[Tensor, Tensor, Tensor]:
    length, batch, count = logits.shape
    lanes = triton.next_power_of_2(count // rule.groups)
    blocks, constants = _tiles(logits, rule, triton.next_power_of_2(rule.groups) * lanes)
    experts = logits.new_empty(length * batch, rule.topk, dtype=torch.int64)
    weights = logits.new_empty(length * batch, rule.topk, dtype=torch.float32)
    shares = weights.new_empty(blocks, batch if with_sums else 0, 2 * count + 2)
    _route[(blocks * batch,)](
        logits, bias, padding, experts, weights, shares if with_sums else None, length, batch, rule.factor,
        rule.groups, rule.chosen_groups, rule.scored_per_group, lanes, **constants,
    )  # fmt: skip
    return experts, weights, shares.sum(0) if with_sums else weights.new_empty(shares.shape[1:])


def route_backward(
    logits: Tensor,
    experts: Tensor,
    padding: Tensor | None,
    d_weights: Tensor,
    d_sums: Tensor | None,
    rule: Rule,
) -> Tensor:
    length, batch, count = logits.shape
    blocks, constants = _tiles(logits, rule, triton.next_power_of_2(count))
    d_logits = torch.empty_like(logits)
    if d_sums is not None:
        d_sums = d_sums.contiguous()
    _route_backward[(blocks * batch,)](
        logits, experts, padding, d_weights.contiguous(), d_sums, d_logits, length, batch, rule.factor,
        **constants,
    )  # fmt: skip
    return d_logits


@triton.jit
def _tokens(padding, length, batch, ROWS: tl.constexpr):
    """This program's tokens, which of them exist, and which count towards the losses."""
    position = (tl.program_id(0) // batch).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, exists = position * batch + tl.program_id(0) % batch, position < length
    real = exists
    if padding is not None:
        real = exists & (tl.load(padding + token, exists, other=1) == 0)
    return token, exists, real


@triton.jit
def _softmax_of(x, among):
    """The softmax of each row's entries that are `among`, and their logsumexp."""
    x = tl.where(among, x, -_INFINITY)
    peak = tl.max(x, 1)[:, None]
    powers = tl.exp(x - peak)
    total = tl.sum(powers, 1)[:, None]
    return powers / total, peak + tl.log(total)


@triton.jit
def _shares_of(scores, among):
    """Each row's entries that are `among`, divided by their sum; and that sum."""
    scores = tl.where(among, scores, 0)
    total = tl.sum(scores, 1)[:, None] + _TINY
    return scores / total, total


@triton.jit
def _ranking(scores, among, COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """0 to COUNT - 1 for each row's best entries of those that are `among`, and -1 for the rest."""
    column = tl.arange(0, COLUMNS)[None, :]
    scores = tl.where(scores != scores, _INFINITY, scores)
    place = tl.full((ROWS, COLUMNS), -1, tl.int32)
    for slot in range(COUNT):
        free = among & (place < 0)
        best = tl.max(tl.where(free, scores, -_INFINITY), 1)[:, None]
        first = tl.min(tl.where(free & (scores == best), column, COLUMNS), 1)[:, None]
        place = tl.where(column == first, slot, place)
    return place


@triton.jit
def _in_best_groups(
    scores,
    SIZE: tl.constexpr, GROUPS: tl.constexpr, CHOSEN: tl.constexpr, SCORED: tl.constexpr,
    ROWS: tl.constexpr, BUNDLES: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Which columns lie in each row's best groups. A group of SIZE experts has a bundle of LANES columns."""
    grouped = tl.reshape(scores, (ROWS * BUNDLES, LANES))
    place = _ranking(grouped, tl.arange(0, LANES)[None, :] < SIZE, SCORED, ROWS * BUNDLES, LANES)
    merit = tl.reshape(tl.sum(tl.where(place >= 0, grouped, 0), 1), (ROWS, BUNDLES))
    standing = _ranking(merit, tl.arange(0, BUNDLES)[None, :] < GROUPS, CHOSEN, ROWS, BUNDLES)
    spread = tl.broadcast_to(standing[:, :, None], (ROWS, BUNDLES, LANES))
    return tl.reshape(spread, (ROWS, BUNDLES * LANES)) >= 0


@triton.jit(do_not_specialize=["length", "batch"])
def _route(
    logits, bias, padding, experts, weights, shares, length, batch, factor,
    GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr, SCORED: tl.constexpr, LANES: tl.constexpr,
    EXPERTS: tl.constexpr, TOPK: tl.constexpr, SIGMOID: tl.constexpr, PRE_SOFTMAX: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, exists, real = _tokens(padding, length, batch, ROWS)
    column = tl.arange(0, COLUMNS)
    numbers = column
    if LANES * GROUPS != EXPERTS and GROUPS > 1:
        numbers = column // LANES * (EXPERTS // GROUPS) + column % LANES
        numbers = tl.where(column % LANES < EXPERTS // GROUPS, numbers, EXPERTS)
    expert, is_expert = numbers[None, :], numbers[None, :] < EXPERTS
    x = read(logits + token * EXPERTS + expert, exists & is_expert)
    probs, log_total = _softmax_of(x, is_expert)
    merit = x
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
        probs, _total = _shares_of(scores, is_expert)
        merit = scores
    elif PRE_SOFTMAX:
        merit = probs
    if bias is not None:
        merit += read(bias + expert, is_expert)
    among = is_expert & exists
    if GROUPS > 1:
        among &= _in_best_groups(
            merit, EXPERTS // GROUPS, GROUPS, CHOSEN_GROUPS, SCORED, ROWS, COLUMNS // LANES, LANES
        )
    place = _ranking(merit, among, TOPK, ROWS, COLUMNS)
    chosen = place >= 0
    if SIGMOID:
        weight = scores
        if TOPK > 1:
            weight, _total = _shares_of(scores, chosen)
    elif PRE_SOFTMAX:
        weight = probs
    else:
        weight, _log_total = _softmax_of(x, chosen | ~exists)
    tl.store(experts + token * TOPK + place, expert.to(tl.int64), chosen)
    tl.store(weights + token * TOPK + place, weight * factor, chosen)
    if shares is not None:
        if bias is not None or GROUPS > 1:
            chosen = _ranking(x, is_expert, TOPK, ROWS, COLUMNS) >= 0
        own = shares + tl.program_id(0).to(tl.int64) * (2 * EXPERTS + 2)
        tl.store(own + numbers, tl.sum(tl.where(real, probs, 0), 0), numbers < EXPERTS)
        tl.store(own + EXPERTS + numbers, tl.sum((real & chosen).to(tl.float32), 0), numbers < EXPERTS)
        tl.store(own + 2 * EXPERTS, tl.sum(tl.where(real, log_total * log_total, 0)))
        tl.store(own + 2 * EXPERTS + 1, tl.sum(real.to(tl.float32)))


@triton.jit
def _centred(grad, shares):
    """`grad`, less each row's mean under `shares`."""
    return grad - tl.sum(grad * shares, 1)[:, None]


@triton.jit(do_not_specialize=["length", "batch"])
def _route_backward(
    logits, experts, padding, d_weights, d_sums, d_logits, length, batch, factor,
    EXPERTS: tl.constexpr, TOPK: tl.constexpr, SIGMOID: tl.constexpr, PRE_SOFTMAX: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, exists, real = _tokens(padding, length, batch, ROWS)
    expert = tl.arange(0, COLUMNS)[None, :]
    is_expert = expert < EXPERTS
    x = read(logits + token * EXPERTS + expert, exists & is_expert)
    grad, picks = tl.full((ROWS, COLUMNS), 0, tl.float32), tl.full((ROWS, COLUMNS), 0, tl.int32)
    for slot in range(TOPK):
        is_it = expert == tl.load(experts + token * TOPK + slot, exists, other=0).to(tl.int32)
        grad = tl.where(is_it, read(d_weights + token * TOPK + slot, exists) * factor, grad)
        picks = tl.where(is_it, 1, picks)
    chosen = picks > 0
    probs, log_total = _softmax_of(x, is_expert)
    if d_sums is not None:
        own = d_sums + tl.program_id(0) % batch * (2 * EXPERTS + 2)
        d_probs, d_z = read(own + expert, is_expert), tl.load(own + 2 * EXPERTS)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
        if TOPK > 1:
            weight, total = _shares_of(scores, chosen)
            grad = tl.where(chosen, _centred(grad, weight) / total, 0)
        if d_sums is not None:
            shares, whole = _shares_of(scores, is_expert)
            grad += tl.where(real, _centred(d_probs, shares) / whole, 0)
        d_x = grad * scores * (1 - scores)
    else:
        weight = probs
        if not PRE_SOFTMAX:
            weight, _log_total = _softmax_of(x, chosen)
        d_x = weight * _centred(grad, weight)
        if d_sums is not None:
            d_x += tl.where(real, probs * _centred(d_probs, probs), 0)
    if d_sums is not None:
        d_x += tl.where(real, 2 * d_z * log_total * probs, 0)
    write(d_logits + token * EXPERTS + expert, d_x, exists & is_expert)


def losses_and_slopes(sums: Tensor, topk: int, coefficients: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Compute the losses and their slopes. Values and coefficients are in the order of `LOSSES`."""
    balance, by_sequence, z = map(float, coefficients)
    losses, slopes = sums.new_empty(3), sums.new_empty(sums.shape)
    count = sums.shape[1] // 2 - 1
    columns = triton.next_power_of_2(count)
    _losses[(1,)](sums.contiguous(), losses, slopes, len(sums), balance, by_sequence, z, count, topk, columns)
    return losses, slopes


@triton.jit(do_not_specialize=["sequences"])
def _losses(
    sums, losses, slopes, sequences, balance, by_sequence, z,
    EXPERTS: tl.constexpr, TOPK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    expert = tl.arange(0, COLUMNS)
    is_expert = expert < EXPERTS
    probs, counts = tl.full((COLUMNS,), 0, tl.float32), tl.full((COLUMNS,), 0, tl.float32)
    overlaps = tl.full((COLUMNS,), 0, tl.float32)
    z_sum, tokens, filled = tl.full((), 0, tl.float32), tl.full((), 0, tl.float32), tl.full((), 0, tl.float32)
    for sequence in between(0, sequences):
        row = sums + sequence * (2 * EXPERTS + 2)
        own_probs, own_counts = read(row + expert, is_expert), read(row + EXPERTS + expert, is_expert)
        length = tl.load(row + 2 * EXPERTS + 1)
        probs += own_probs
        counts += own_counts
        overlaps += own_probs * own_counts / tl.maximum(length * length, 1.0)
        z_sum += tl.load(row + 2 * EXPERTS)
        tokens += length
        filled += (length > 0).to(tl.float32)
    tokens = tl.maximum(tokens, 1.0)
    slope = counts * (EXPERTS / TOPK) / (tokens * tokens)
    per_sequence = (EXPERTS / TOPK) / tl.maximum(filled, 1.0)
    tl.store(losses, tl.sum(slope * probs))
    tl.store(losses + 1, tl.sum(overlaps) * per_sequence)
    tl.store(losses + 2, z_sum / tokens)
    for sequence in between(0, sequences):
        first = sequence * (2 * EXPERTS + 2)
        length = tl.load(sums + first + 2 * EXPERTS + 1)
        own_slope = read(sums + first + EXPERTS + expert, is_expert) / tl.maximum(length * length, 1.0)
        tl.store(slopes + first + expert, balance * slope + by_sequence * per_sequence * own_slope, is_expert)
        tl.store(slopes + first + EXPERTS + expert, 0.0, is_expert)
        tl.store(slopes + first + 2 * EXPERTS, z / tokens)
        tl.store(slopes + first + 2 * EXPERTS + 1, 0.0)
