"""Each token's best experts."""

import math

import torch
from torch import Tensor

from megatron.core._kernels import _cpp
from megatron.core._kernels._operator import operator


def top_k(scores: Tensor, k: int) -> Tensor:
    """Return `scores.topk(k).indices` of a matrix. Torch decides ties, so they fall as in Megatron."""
    if scores.is_cpu:
        return _top_k_on_cpu(scores.detach(), k)
    return scores.detach().topk(k).indices


def _empty_indices(scores: Tensor, k: int) -> Tensor:
    return scores.new_empty(scores.shape[0], k, dtype=torch.int64)


@operator(_empty_indices)
def _top_k_on_cpu(scores: Tensor, k: int) -> Tensor:
    if _cpp.takes(scores) and scores.dtype == torch.float32 and 0 < k <= scores.shape[1]:
        best = _empty_indices(scores, k)
        tokens, experts = scores.shape
        if _cpp.run("top_k", _cpp.strided(_cpp.with_contiguous_rows(scores)), tokens, experts, k, best):
            return best
    return scores.topk(k).indices.contiguous()


def in_best_groups(scores: Tensor, groups: int, chosen: int, scored: int) -> Tensor:
    """Return `scores` [T, E], with -inf outside each token's `chosen` best groups.

    A group scores the sum of its `scored` best experts.
    """
    grouped = scores.unflatten(1, (groups, -1))
    best = grouped.topk(scored).values.sum(-1).topk(chosen).indices
    is_out = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
    return grouped.masked_fill(is_out[..., None], -math.inf).flatten(1)
