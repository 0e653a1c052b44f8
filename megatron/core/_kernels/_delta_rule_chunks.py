"""The gated delta rule, a chunk at a time, in batched products and with its backward pass written out.

A chunk starts from the state S. G is the running sum of the log-decays, D_ij = exp(G_i - G_j) where token i
sees token j, and `*` is elementwise:

    U = (I + strictly_lower(beta D * K K'))^-1  beta (V - exp(G) K S)      what each token writes
    O = exp(G) Q S + (D * Q K') U
    S = exp(G_last) S + (exp(G_last - G) K)' U

Tensors are [chunks, b, key heads, value heads of a key head, tokens of a chunk, width], in at least fp32.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vecdot

NORM_EPSILON = 1e-6


def chunk_length(tokens: int, key_size: int) -> int:
    """Choose a length. A chunk's work grows with it, and the states to keep grow with the size of a head."""
    return min(tokens, 64 if key_size > 64 else 32)


class _Grid(NamedTuple):
    key_heads: int
    chunk_length: int

    @staticmethod
    def of(key: Tensor) -> "_Grid":
        return _Grid(key.shape[2], chunk_length(len(key), key.shape[3]))

    def view(self, x: Tensor) -> Tensor:
        """See [s, b, a multiple of the key heads, d] by chunks, of which the last is filled up with zeros."""
        if missing := -len(x) % self.chunk_length:
            x = F.pad(x, (0, 0, 0, 0, 0, 0, 0, missing))
        return x.unflatten(2, (self.key_heads, -1)).unflatten(0, (-1, self.chunk_length)).movedim(1, -2)

    def copy(self, x: Tensor) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        return self.view(x).to(wide, memory_format=torch.contiguous_format, copy=True)


class Kept(NamedTuple):
    """What backward needs of forward."""

    query: Tensor
    key: Tensor
    query_scale: Tensor
    key_scale: Tensor
    """What made those two of unit length."""
    inverse: Tensor
    written: Tensor
    """U."""
    states: Tensor
    """Before each chunk, as [key size, value size]."""


class Decays(NamedTuple):
    """The shares that survive. Of those that a token cannot see, only `between` is not 0."""

    sees: Tensor
    """1 where token i sees token j, in its own chunk."""
    between: Tensor
    """D."""
    from_start: Tensor
    to_end: Tensor
    across: Tensor


def forward(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, write_logits: Tensor, places: Tensor
) -> tuple[Tensor, Kept]:
    """Compute the output, and what backward needs, from the arguments of `delta_rule`."""
    grid = _Grid.of(key)
    (q, q_scale), (k, k_scale) = (_to_unit_length(grid.copy(x)) for x in (query, key))
    beta = grid.copy(write_logits[..., None]).sigmoid_()
    decays = _decays(grid.copy(log_decay[..., None]), places)

    # D * M is exp(G) M exp(-G), so the decay can be applied after inverting, and never enters the solver.
    inverse = _inverse_of_one_plus(beta * (k @ k.mT).mul_(decays.sees)).mul_(decays.between)
    wanted = grid.copy(value).mul_(beta)
    written, states = _scan(wanted, inverse, k * (beta * decays.from_start), k * decays.to_end, decays.across)
    del wanted

    scale = key.shape[-1] ** -0.5
    output = (decays.between * (q @ k.mT).mul_(scale * decays.sees)) @ written
    _add_product(output[1:], q[1:] * (scale * decays.from_start[1:]), states[1:])
    return _in_rows(output, len(value), value.dtype), Kept(q, k, q_scale, k_scale, inverse, written, states)


def _scan(
    wanted: Tensor, inverse: Tensor, reading: Tensor, writing: Tensor, across: Tensor
) -> tuple[Tensor, Tensor]:
    """Go through the chunks, and return U and the states. `reading` and `writing` are scaled keys."""
    written = torch.empty_like(wanted)
    states = wanted.new_empty(*wanted.shape[:-2], reading.shape[-1], wanted.shape[-1])
    x, u, s, t, read, write, decay = _by_chunk(wanted, written, states, inverse, reading, writing.mT, across)
    s[0].zero_()
    torch.bmm(t[0], x[0], out=u[0])
    for n in range(1, len(s)):
        torch.mul(s[n - 1], decay[n - 1], out=s[n]).baddbmm_(write[n - 1], u[n - 1])
        torch.bmm(t[n], x[n].baddbmm_(read[n], s[n], alpha=-1), out=u[n])
    return written, states


def backward(
    grad: Tensor, kept: Kept, log_decay: Tensor, write_logits: Tensor, places: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of the query, the key, the value, the log-decay and the write logits."""
    q, k = kept.query, kept.key
    grid = _Grid(k.shape[2], k.shape[-2])
    logits = grid.copy(write_logits[..., None])
    beta = logits.sigmoid()
    decays = _decays(grid.copy(log_decay[..., None]), places)
    d_output = grid.copy(grad).mul_(k.shape[-1] ** -0.5)
    scores = (q @ k.mT).mul_(decays.sees)

    d_wanted, d_states = _scan_back(d_output, scores, beta, kept, decays)
    d_logits = vecdot(d_wanted, kept.written)[..., None] * torch.sigmoid(-logits)
    d_value = d_wanted.mul_(beta)
    d_q, d_k, d_log_decay = _through_states(d_output, d_value, d_states, kept, decays)
    del d_states

    d_scores = (d_output @ kept.written.mT).mul_(decays.between)
    d_overlaps = (d_value @ kept.written.mT).mul_(decays.between)  # With the opposite sign.
    sees_earlier = decays.sees.tril(-1)
    by_key_head = _sum_over_value_heads(d_scores).mul_(decays.sees)
    _add_product(d_q, by_key_head, k)
    _add_product(d_k, by_key_head.mT, q)
    by_key_head = _sum_over_value_heads(d_overlaps).mul_(sees_earlier)
    _add_product(d_k, by_key_head, k, sign=-1)
    _add_product(d_k, by_key_head.mT, k, sign=-1)

    # The diagonal does not decay. It is left out, as its rounding would drown a strong decay's gradient.
    d_gaps = d_scores.mul_(scores.mul_(sees_earlier))
    d_gaps.addcmul_(d_overlaps, (k @ k.mT).mul_(sees_earlier), value=-1)
    d_log_decay += _running_sum(d_gaps.sum(-1) - d_gaps.sum(-2), decays.sees.mT)

    length = len(grad)
    return (
        _in_rows(_before_unit_length(d_q, q, kept.query_scale), length, grad.dtype),
        _in_rows(_before_unit_length(d_k, k, kept.key_scale), length, grad.dtype),
        _in_rows(d_value, length, grad.dtype),
        _in_rows(d_log_decay[..., None], length, log_decay.dtype).squeeze(-1),
        _in_rows(d_logits, length, write_logits.dtype).squeeze(-1),
    )


def _scan_back(
    d_output: Tensor, scores: Tensor, beta: Tensor, kept: Kept, decays: Decays
) -> tuple[Tensor, Tensor]:
    """Return the gradients of beta V, and of the states after all chunks but the last."""
    reading, writing = kept.key * (beta * decays.from_start), kept.key * decays.to_end
    d_written = (decays.between * scores).mT @ d_output
    d_states = (kept.query[1:] * decays.from_start[1:]).mT @ d_output[1:]
    d_wanted = torch.empty_like(d_written)
    d_x, d_u, d_after = _by_chunk(d_wanted, d_written, d_states)
    t, read, write, decay = _by_chunk(kept.inverse.mT, reading.mT, writing, decays.across)
    torch.bmm(t[-1], d_u[-1], out=d_x[-1])
    for n in reversed(range(len(d_after))):
        d_after[n].baddbmm_(read[n + 1], d_x[n + 1], alpha=-1)
        torch.bmm(t[n], d_u[n].baddbmm_(write[n], d_after[n]), out=d_x[n])
        if n > 0:
            d_after[n - 1].addcmul_(d_after[n], decay[n])
    return d_wanted, d_states


def _through_states(
    d_output: Tensor, d_value: Tensor, d_states: Tensor, kept: Kept, decays: Decays
) -> tuple[Tensor, Tensor, Tensor]:
    """Return what Q, K and the log-decays get for reading the states, and for writing them."""
    q, k, states = kept.query, kept.key, kept.states
    d_q, d_k = torch.zeros_like(q), torch.zeros_like(k)
    d_sums = q.new_zeros(d_value.shape[:-1])

    part = (d_output[1:] @ states[1:].mT).mul_(decays.from_start[1:])
    d_q[1:] += _sum_over_value_heads(part)
    d_sums[1:] += part.mul_(q[1:]).sum(-1)
    torch.matmul(d_value[1:], states[1:].mT, out=part).mul_(decays.from_start[1:])
    d_k[1:] -= _sum_over_value_heads(part)
    d_sums[1:] -= part.mul_(k[1:]).sum(-1)
    d_log_decay = _running_sum(d_sums, decays.sees.mT)

    torch.matmul(kept.written[:-1], d_states.mT, out=part).mul_(decays.to_end[:-1])
    d_k[:-1] += _sum_over_value_heads(part)
    d_log_decay[:-1] += _running_sum(part.mul_(k[:-1]).sum(-1), decays.sees[:-1].tril(-1))
    d_log_decay[:-1] += d_states.mul_(states[:-1]).sum((-2, -1))[..., None] * decays.across[:-1, ..., 0]
    return d_q, d_k, d_log_decay


def _decays(log_decay: Tensor, places: Tensor) -> Decays:
    """Compute the shares. None falls below the squared rounding error, so no product meets a subnormal."""
    floor = 2 * math.log(torch.finfo(log_decay.dtype).eps)
    index = torch.arange(log_decay.shape[-2], device=places.device)
    distance = index[:, None] - index
    places = _Grid(1, len(index)).view(places[..., None, None])
    sees = ((distance >= 0) & (distance <= places)).to(log_decay.dtype)

    sums = _running_sum(log_decay.squeeze(-1).clamp(min=floor), sees)[..., None]
    between = (sums - sums.mT).clamp_(floor, 0).exp_()
    from_start = sums.clamp(min=floor).exp_().mul_(places > index[:, None])
    to_end = (between[..., -1:, :] * sees[..., -1:, :]).mT
    return Decays(sees, between, from_start, to_end, from_start[..., -1:, :])


def _running_sum(x: Tensor, sees: Tensor) -> Tensor:
    """Sum, for each token, `x` [..., tokens] of those that it sees. float64 is never lowered to TF32."""
    sums = x.flatten(2, 3).double() @ sees[:, :, 0, 0].mT.double()
    return sums.to(x.dtype).view(x.shape)


def _inverse_of_one_plus(lower: Tensor) -> Tensor:
    """Invert 1 + what lies below the diagonal. The solver writes by columns, so it gets the transpose."""
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower.mT, identity, upper=True, unitriangular=True).mT.contiguous()


def _by_chunk(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """View each as one batch of matrices for every chunk."""
    return [x.flatten(1, 3).unbind() for x in tensors]


def _add_product(total: Tensor, left: Tensor, right: Tensor, sign: int = 1) -> None:
    total.flatten(0, -3).baddbmm_(left.flatten(0, -3), right.flatten(0, -3), alpha=sign)


def _sum_over_value_heads(x: Tensor) -> Tensor:
    return x.sum(3, keepdim=True)


def _to_unit_length(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().add_(NORM_EPSILON).rsqrt_()
    return x.mul_(scale), scale


def _before_unit_length(grad: Tensor, unit: Tensor, scale: Tensor) -> Tensor:
    return grad.addcmul_(unit, vecdot(grad, unit)[..., None], value=-1).mul_(scale)


def _in_rows(x: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    rows = x.movedim(-2, 1).to(dtype, memory_format=torch.contiguous_format, copy=True)
    return rows.flatten(3, 4).flatten(0, 1)[:length]


def new_kept(key: Tensor, value: Tensor) -> Kept:
    """Return empty tensors of the shapes that `forward` keeps."""
    grid = _Grid.of(key)
    k, v = (grid.copy(x) for x in (key, value))
    scale = k.new_empty(*k.shape[:-1], 1)
    inverse = v.new_empty(*v.shape[:-1], v.shape[-2])
    states = v.new_empty(*v.shape[:-2], k.shape[-1], v.shape[-1])
    return Kept(k, torch.empty_like(k), scale, torch.empty_like(scale), inverse, v, states)
