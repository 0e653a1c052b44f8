"""From logits to each token's experts and weights, and to the router's losses.

The losses see the tokens only through `sums`, [sequences, 2E + 2]. A row holds each expert's summed
probability, how often each expert was chosen, the sum of logsumexp(logits)^2, and the number of tokens.
Ranks that split a micro-batch add theirs up. Every loss is linear in the entries that have a gradient, so
its slopes are known in forward, and backward only scales them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.core._kernels._operator import operator
from megatron.core._kernels._optional import triton_kernels
from megatron.core._kernels.top_k import in_best_groups, top_k

BALANCE, SEQUENCE_BALANCE, Z_LOSS = "load_balancing_loss", "seq_load_balancing_loss", "z_loss"
LOSSES = BALANCE, SEQUENCE_BALANCE, Z_LOSS
FUSED_SCORES = "softmax", "sigmoid"


class Rule(NamedTuple):
    """How a token's logits become its choices."""

    topk: int
    score: str = "softmax"
    pre_softmax: bool = False
    factor: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    scored_per_group: int = 1


class Sums(NamedTuple):
    """Views of the parts of `sums`, or of their slopes."""

    probs: Tensor
    counts: Tensor
    z: Tensor
    lengths: Tensor

    @staticmethod
    def of(sums: Tensor) -> "Sums":
        experts = sums.shape[1] // 2 - 1
        return Sums(sums[:, :experts], sums[:, experts:-2], sums[:, -2:-1], sums[:, -1:])


def route(
    logits: Tensor, bias: Tensor | None, padding: Tensor | None, rule: Rule, losses: list[str], kernel: str
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Choose experts and weights [s x b, k], and take the sums if there are `losses`.

    `logits` are [s, b, E] and `padding` is [s x b]. Weights and sums are at least fp32. The load in the sums
    is that of plain top-k, with no bias and no groups.
    """
    if kernel == "triton" and rule.score in FUSED_SCORES:
        experts, weights, sums = _FusedRoute.apply(logits.contiguous(), bias, padding, rule, bool(losses))
        return experts, weights, sums if losses else None
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    experts, weights, scores = _choose(logits.flatten(0, 1), bias, rule)
    if not losses:
        return experts, weights, None
    is_plain = bias is None and rule.groups == 1
    load = experts if is_plain else top_k(logits.flatten(0, 1), rule.topk)
    return experts, weights, load_sums(logits, load, padding, rule.score, losses, scores)


def _choose(logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the experts, their weights, and all experts' scores if the choice needed them."""
    if rule.score == "softmax" and not rule.pre_softmax:
        scores, experts = None, _best(logits.detach(), rule)
    else:
        scores = _scores(logits, rule.score)
        experts = _best(scores.detach() if bias is None else scores.detach() + bias, rule)
    return experts, weights_of(logits, experts, rule, scores), scores


def weights_of(logits: Tensor, experts: Tensor, rule: Rule, scores: Tensor | None = None) -> Tensor:
    """Weigh any choice of `experts` [T, k] by `logits` [T, E], whose `scores` the caller may have at hand."""
    if rule.score == "softmax" and not rule.pre_softmax:
        weights = logits.gather(1, experts).softmax(-1)
    else:
        scores = _scores(logits, rule.score) if scores is None else scores
        weights = scores.gather(1, experts)
        if rule.score != "softmax" and rule.topk > 1:
            weights = _normalized(weights)
    return weights if rule.factor == 1 else weights * rule.factor


def _best(scores: Tensor, rule: Rule) -> Tensor:
    if rule.groups > 1:
        scores = in_best_groups(scores, rule.groups, rule.chosen_groups, rule.scored_per_group)
    return top_k(scores, rule.topk)


def _scores(logits: Tensor, score: str) -> Tensor:
    if score == "softmax":
        return logits.softmax(-1)
    if score == "sigmoid":
        return logits.sigmoid()
    return F.softplus(logits).clamp(min=1e-30).sqrt()


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def load_sums(
    logits: Tensor,
    experts: Tensor,
    padding: Tensor | None,
    score: str,
    losses: list[str],
    scores: Tensor | None = None,
) -> Tensor:
    """Take the sums for any choice of `experts` [s x b, k]. Parts that none of `losses` reads are zero."""
    length, batch, count = logits.shape
    is_padding = None if padding is None else padding.view(length, batch, 1)
    if is_padding is None:
        real = logits.new_ones(()).expand(length, batch, 1)
    else:
        real = (~is_padding).to(logits.dtype)

    def summed(by_token: Tensor) -> Tensor:
        return (by_token if is_padding is None else by_token.masked_fill(is_padding, 0)).sum(0)

    probs = counts = logits.new_zeros(batch, count)
    z = counts[:, :1]
    if Z_LOSS in losses:
        z = summed(logits.logsumexp(-1, keepdim=True).square())
    if losses != [Z_LOSS]:
        scores = _scores(logits, score) if scores is None else scores.view(logits.shape)
        probs = summed(scores if score == "softmax" else _normalized(scores))
        places = experts.view(length, batch, experts.shape[1]).transpose(0, 1)
        ones = real.transpose(0, 1).expand(places.shape)
        counts = counts.scatter_add(1, places.flatten(1), ones.flatten(1))  # Exact, in any order.
    return torch.cat([probs, counts, z, real.sum(0)], dim=1)


def losses_and_slopes(
    sums: Tensor, topk: int, coefficients: Mapping[str, float], kernel: str
) -> tuple[dict[str, Tensor], Tensor]:
    """Return those of `LOSSES` that have a coefficient, without it, and their weighted total's gradient."""
    sums = sums.detach()
    if kernel == "triton":
        values, slopes = _fused_losses(sums, topk, [coefficients.get(name, 0.0) for name in LOSSES])
        return {name: values[index] for index, name in enumerate(LOSSES) if name in coefficients}, slopes
    slopes = torch.zeros_like(sums)
    losses = {}
    given, into = Sums.of(sums), Sums.of(slopes)
    tokens = given.lengths.sum().clamp(min=1)

    def add(name: str, slope: Tensor, terms: Tensor, total_slope: Tensor) -> None:
        losses[name] = (slope * terms).sum()
        total_slope.add_(slope, alpha=coefficients[name])

    if BALANCE in coefficients:
        add(BALANCE, balance_slope(given.counts.sum(0), tokens, topk), given.probs, into.probs)
    if SEQUENCE_BALANCE in coefficients:
        sequences = given.lengths.count_nonzero().clamp(min=1)
        slope = balance_slope(given.counts, given.lengths.clamp(min=1), topk) / sequences
        add(SEQUENCE_BALANCE, slope, given.probs, into.probs)
    if Z_LOSS in coefficients:
        add(Z_LOSS, tokens.reciprocal(), given.z, into.z)
    return losses, slopes


def balance_slope(counts: Tensor, tokens: Tensor, topk: int) -> Tensor:
    """Return the balancing loss's slope along each expert's summed probability, in which it is linear."""
    return counts * (counts.shape[-1] / topk) / tokens.square()


class _FusedRoute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, bias: Tensor | None, padding: Tensor | None, rule: Rule, with_sums: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        grouping = [rule.groups, rule.chosen_groups, rule.scored_per_group]
        experts, weights, sums = _fused_route(
            logits, bias, padding, rule.topk, rule.score, rule.pre_softmax, rule.factor, grouping, with_sums
        )
        ctx.save_for_backward(logits, experts, padding)
        ctx.rule, ctx.with_sums = rule, with_sums
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # Or autograd fills a gradient for `experts`.
        return experts, weights, sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Any, d_weights: Tensor | None, d_sums: Tensor | None) -> tuple[Any, ...]:
        logits, experts, padding = ctx.saved_tensors
        rule = ctx.rule
        if d_weights is None:
            d_weights = torch.zeros_like(experts, dtype=torch.float32)
        d_sums = d_sums if ctx.with_sums else None
        d_logits = _fused_route_backward(
            logits, experts, padding, d_weights, d_sums, rule.score, rule.pre_softmax, rule.factor
        )
        return d_logits, None, None, None, None


def _empty_route(
    logits: Tensor,
    bias: Tensor | None,
    padding: Tensor | None,
    topk: int,
    score: str,
    pre_softmax: bool,
    factor: float,
    grouping: list[int],
    with_sums: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    length, batch, count = logits.shape
    experts = logits.new_empty(length * batch, topk, dtype=torch.int64)
    weights = logits.new_empty(length * batch, topk, dtype=torch.float32)
    return experts, weights, weights.new_empty(batch if with_sums else 0, 2 * count + 2)


@operator(_empty_route)
def _fused_route(
    logits: Tensor,
    bias: Tensor | None,
    padding: Tensor | None,
    topk: int,
    score: str,
    pre_softmax: bool,
    factor: float,
    grouping: list[int],
    with_sums: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    groups, chosen_groups, scored_per_group = grouping
    rule = Rule(topk, score, pre_softmax, factor, groups, chosen_groups, scored_per_group)
    return triton_kernels("router").route(logits, bias, padding, rule, with_sums)


@operator(lambda logits, *_: torch.empty_like(logits))
def _fused_route_backward(
    logits: Tensor,
    experts: Tensor,
    padding: Tensor | None,
    d_weights: Tensor,
    d_sums: Tensor | None,
    score: str,
    pre_softmax: bool,
    factor: float,
) -> Tensor:
    rule = Rule(experts.shape[1], score, pre_softmax, factor)
    return triton_kernels("router").route_backward(logits, experts, padding, d_weights, d_sums, rule)


@operator(lambda sums, *_: (sums.new_empty(len(LOSSES)), sums.new_empty(sums.shape)))
def _fused_losses(sums: Tensor, topk: int, coefficients: list[float]) -> tuple[Tensor, Tensor]:
    return triton_kernels("router").losses_and_slopes(sums, topk, coefficients)
