"""Quantile balancing: a threshold beta for each expert, above which it would get an even share of the tokens.

For the logits s of m tokens and n experts, a token chooses the top k of s - beta. With alpha its (k + 1)-th
largest s - beta, it takes expert j if its margin s_j - alpha exceeds beta_j. So j's next beta is the
(m k / n + 1)-th largest of its margins.
"""

import math

import torch
from torch import Tensor

from megatron.core._kernels._operator import no_result, operator
from megatron.core._parallel import comm
from megatron.core._step import microbatches

NAME = "qb_beta"


@operator(no_result, mutates=("totals",))
def add_quantiles(totals: Tensor, margins: Tensor, padding: Tensor, topk: int) -> None:
    """Add the quantiles of a micro-batch's `margins` [m, n] to `totals` [2, n]: their sums, and their counts.

    `padding` [m] marks the rows to leave out. A quantile that is not finite would stay in beta for ever, so
    it is not counted.
    """
    tokens, experts = margins.shape
    if microbatches.is_recomputing() or not tokens:
        return
    by_expert = margins.masked_fill(padding[:, None], -math.inf).T.contiguous()
    largest = by_expert.topk(tokens * topk // experts + 1).values
    even_share = (~padding).sum() * topk // experts
    quantiles = largest.index_select(1, even_share.view(1)).flatten()
    is_finite = quantiles.isfinite()
    totals[0] += torch.where(is_finite, quantiles, 0)
    totals[1] += is_finite


def end_step(beta: Tensor, totals: Tensor, ema: float, data_parallel: comm.Group) -> None:
    """Move `beta` towards the mean quantiles of the global batch, and centre it."""
    sums, counts = comm.all_reduce(totals, data_parallel)
    moved = torch.where(counts > 0, ema * beta + (1 - ema) * sums / counts, beta)
    beta.copy_(torch.where(counts.any(), moved - moved.mean(), beta))
    totals.zero_()
