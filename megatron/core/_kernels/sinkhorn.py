"""Sinkhorn balancing in the log domain, with a bound on its rounds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.core._kernels._operator import operator
from megatron.core._kernels._optional import triton_kernels

_LOWEST = -1e30
"""Stands for minus infinity, with room for any number of rounds to add to it."""
NEGLIGIBLE = -60.0
"""A floor for logits relative to their peak. CPUs take ten times longer on numbers near underflow."""


@dataclass(frozen=True)
class Balance:
    scores: Tensor
    """[T, E]. Their softmax gives every expert the same load."""
    offsets: Tensor
    """[E]."""
    rounds: Tensor
    residual: Tensor
    """The last round's largest correction: about the worst expert's relative distance from its share."""


@torch.no_grad()
def balance(
    logits: Tensor, tol: float, max_iters: int, padding: Tensor | None = None, kernel: str = "torch"
) -> Balance:
    """Add an offset to each expert's logits until no offset moves by `tol`, for at most `max_iters` rounds.

    Finite for all finite logits. Tokens marked in `padding` [T] are not counted.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = (logits - logits.amax(-1, keepdim=True)).clamp(min=_LOWEST)
    if padding is None:
        counted = torch.ones_like(logits[:, 0])
    else:
        counted = (~padding | padding.all()).to(logits.dtype)
    log_weight = (counted * logits.shape[1] / counted.sum()).log()
    state = _sinkhorn(logits, log_weight, kernel, tol, max_iters)
    return Balance(logits + state[:-2], offsets=state[:-2], rounds=state[-2], residual=state[-1])


@operator(lambda logits, *_: logits.new_empty(logits.shape[1] + 2))
def _sinkhorn(logits: Tensor, log_weight: Tensor, kernel: str, tol: float, max_iters: int) -> Tensor:
    if kernel == "triton" and len(logits):
        return triton_kernels("sinkhorn").offsets(logits, log_weight, tol, max_iters)
    return offsets(logits, log_weight, tol, max_iters)


def offsets(logits: Tensor, log_weight: Tensor, tol: float, max_iters: int) -> Tensor:
    """Return each expert's offset, then the rounds taken and the residual.

    Off the CPU nothing is read back: every round runs, and those after the stop change nothing.
    """
    by_expert = logits.T.contiguous()
    offset = logits.new_zeros(len(by_expert), 1)
    rounds, residual = logits.new_zeros(()), logits.new_zeros(())
    moving = torch.ones((), dtype=torch.bool, device=logits.device)
    weight = log_weight.exp()
    for earlier in range(max_iters if len(logits) else 0):
        scores = by_expert + offset
        if earlier:  # The first round left every expert 1/T of its share or more, so a floor loses nothing.
            shares = scores.sub_(scores.amax(0)).clamp_(min=NEGLIGIBLE).exp_()
            excess = shares.mul_(weight / shares.sum(0)).sum(1, keepdim=True).log_()
        else:
            excess = (scores.log_softmax(0) + log_weight).logsumexp(1, keepdim=True)
        offset = offset - excess * moving
        residual = torch.where(moving, excess.abs().amax(), residual)
        rounds = rounds + moving
        moving = moving & (residual >= tol)
        if logits.is_cpu and not moving:
            break
    return torch.cat([offset.flatten(), rounds[None], residual[None]])
