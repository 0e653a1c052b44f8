"""Inputs for the cross-entropy, and what torch's own makes of them in float64."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

TOLERANCE = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def make_inputs(valid, rows, dtype=torch.float64, tokens=23):
    generator = torch.Generator().manual_seed(valid)
    hidden, weight = (
        torch.randn(n, 8, generator=generator).to(dtype).requires_grad_() for n in (tokens, rows)
    )
    grad = torch.randn(tokens, generator=generator).to(torch.promote_types(dtype, torch.float32))
    return hidden, weight, torch.randint(valid, (tokens,), generator=generator), grad


def expected_linear(hidden, weight, labels, grad, valid):
    hidden, weight = (t.detach().double().requires_grad_() for t in (hidden, weight))
    loss = F.cross_entropy(hidden @ weight[:valid].T, labels, reduction="none")
    return [loss, *torch.autograd.grad(loss, [hidden, weight], grad.double())]


def expected_smoothed(logits, labels, grad, smoothing):
    logits = logits.detach().double().requires_grad_()
    targets = torch.full_like(logits, smoothing / (logits.shape[1] - 1)).scatter(
        1, labels[:, None], 1 - smoothing
    )
    loss = F.cross_entropy(logits, targets, reduction="none")
    return [loss, *torch.autograd.grad(loss, logits, grad.double())]


def assert_matches(actual, expected, dtype):
    for got, want in zip(actual, expected, strict=True):
        assert_close(got.double(), want, rtol=0, atol=TOLERANCE[dtype] * want.abs().max().item())
