"""Sinkhorn balancing in the log domain, with a bound on its rounds."""

from dataclasses import dataclass

import torch
from torch import Tensor

_LOWEST = -1e30
"""Stands for minus infinity, with room for any number of rounds to add to it."""


@dataclass(frozen=True)
class Balance:
    scores: Tensor
    """[T, E]. Their softmax gives every expert the same load."""
    rounds: Tensor
    residual: Tensor
    """The last round's largest correction: about the worst expert's relative distance from its share."""


@torch.no_grad()
def balance(logits: Tensor, tol: float, max_iters: int, padding: Tensor | None = None) -> Balance:
    """Add an offset to each expert's logits until no offset moves by `tol`, for at most `max_iters` rounds.

    Finite for all finite logits. Tokens marked in `padding` [T] are not counted. Off the CPU nothing is read
    back: every round runs, and those after the stop change nothing.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = (logits - logits.amax(-1, keepdim=True)).clamp(min=_LOWEST)
    by_expert = logits.T.contiguous()
    counted = (
        torch.ones_like(by_expert[0]) if padding is None else (~padding | padding.all()).to(logits.dtype)
    )
    log_weight = (counted * len(by_expert) / counted.sum()).log()
    offsets, rounds, residual = (
        logits.new_zeros(len(by_expert), 1),
        logits.new_zeros(()),
        logits.new_zeros(()),
    )
    moving = torch.ones((), dtype=torch.bool, device=logits.device)
    for _ in range(max_iters if len(logits) else 0):
        excess = ((by_expert + offsets).log_softmax(0) + log_weight).logsumexp(1, keepdim=True)
        offsets = offsets - excess * moving
        residual = torch.where(moving, excess.abs().amax(), residual)
        rounds = rounds + moving
        moving = moving & (residual >= tol)
        if logits.is_cpu and not moving:
            break
    return Balance(logits + offsets.T, rounds, residual)
