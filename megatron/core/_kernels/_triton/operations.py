"""The kernels outside the experts, each with a small case that sets it beside its reference."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron.core import _rng
from megatron.core._kernels import dropout as reference_dropout
from megatron.core._kernels import rope as reference_rope
from megatron.core._kernels import sinkhorn as reference_sinkhorn
from megatron.core._kernels._agreement import Results
from megatron.core._kernels._triton import dropout, rope, sinkhorn, softmax

_Pair = tuple[Results, Results]
"""The kernel's results and the reference's."""


def _normal(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype, key: int = 0) -> Tensor:
    return _rng.normal(key, *_rng.grid([0] * len(shape), shape, device)).to(dtype)


@torch.enable_grad()
def _with_gradient(name: str, function: Callable[[Tensor], Tensor], x: Tensor) -> dict[str, Tensor]:
    x = x.detach().requires_grad_()
    y = function(x)
    return {name: y.detach(), f"gradient of {name}": torch.autograd.grad(y, x, x.detach().flip(0))[0]}


def _dropout(device: torch.device, dtype: torch.dtype) -> _Pair:
    x = _normal((5, 2, 600), device, dtype)
    settings = 0.3, _rng.derive_key("check"), _rng.grid((2**40, 7, 0), x.shape, device)
    return (
        _with_gradient("dropout", lambda x: dropout.dropout(x, *settings), x),
        _with_gradient("dropout", reference_dropout.Dropout(*settings), x.float()),
    )


def _rope(device: torch.device, dtype: torch.dtype) -> _Pair:
    x, by_pair = _normal((3, 2, 3, 64), device, dtype), 1e4 * _normal((3, 1, 1, 24), device, torch.float32, 1)
    results, expected = dict[str, Tensor](), dict[str, Tensor]()
    for interleaved, name in enumerate(["RoPE", "interleaved RoPE"]):
        angles = torch.stack([by_pair, by_pair], dim=-1 if interleaved else -2).flatten(-2)
        settings: dict[str, Any] = {"angles": angles, "interleaved": bool(interleaved), "gain": 1.25}
        results |= _with_gradient(name, partial(rope.rotate, **settings), x)
        expected |= _with_gradient(name, partial(reference_rope.rotate, **settings), x.float())
    return results, expected


def _sinkhorn(device: torch.device, dtype: torch.dtype) -> _Pair:
    logits = 3 * _normal((1000, 6), device, dtype) + _normal((6,), device, dtype, 1)
    inputs = logits, logits.new_full((1000,), 6 / 1000).log(), 0.0, 3
    want = reference_sinkhorn.offsets(*inputs)[0]
    ways = {"Sinkhorn in one launch": sinkhorn.in_one_launch, "Sinkhorn": sinkhorn.round_by_round}
    return {name: way(*inputs)[:6] for name, way in ways.items()}, dict.fromkeys(ways, want)


def _softmax(device: torch.device, dtype: torch.dtype) -> _Pair:
    logits = 3 * _normal((3, 9001), device, dtype)
    expected = {"softmax": logits.float().softmax(1), "softmax's sum": logits.float().logsumexp(1).exp()}
    peak, total = softmax.softmax_(logits).unbind(1)
    return {"softmax": logits, "softmax's sum": peak.exp() * total}, expected


OPERATIONS: dict[str, tuple[Callable[..., Any], Callable[[torch.device, torch.dtype], _Pair]]] = {
    "dropout": (dropout.dropout, _dropout),
    "RoPE": (rope.rotate, _rope),
    "Sinkhorn": (sinkhorn.offsets, _sinkhorn),
    "softmax": (softmax.softmax_, _softmax),
}
