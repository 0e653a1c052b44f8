"""Attention sinks, for any kernel: a logit z for each head joins every row's softmax, and has no value.

The keys then keep the share sigmoid(lse - z) of a row, where lse is their log-sum-exp. A kernel's backward
reads only the output and the softmax's denominator, so with the sink counted in both it is exact.
Sinks are [heads], and the other statistics [b, heads, queries].
"""

import torch
from torch import Tensor


def share_of_keys(log_sums: Tensor, sinks: Tensor) -> Tensor:
    return (log_sums - sinks[:, None].to(log_sums.dtype)).sigmoid()


def shrink_(output: Tensor, log_sums: Tensor, sinks: Tensor) -> None:
    """Turn the output [queries, b, heads, d] of plain attention into that with sinks."""
    output.mul_(share_of_keys(log_sums, sinks).permute(2, 0, 1)[..., None])


def log_sum_exp(log_sums: Tensor, sinks: Tensor) -> Tensor:
    return torch.logaddexp(log_sums, sinks[:, None].to(log_sums.dtype))


def gradient(output: Tensor, grad: Tensor, log_sums: Tensor, sinks: Tensor) -> Tensor:
    """Return the gradient of the sinks, from the shrunk output and its gradient."""
    along_output = (grad.to(log_sums.dtype) * output).sum(-1).permute(1, 2, 0)
    share_of_sink = (sinks[:, None] - log_sums).sigmoid()
    return -(share_of_sink * along_output).sum((0, 2)).to(sinks.dtype)
