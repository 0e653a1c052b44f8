"""The round trip through DeepEP, and its comparison with ours before it is trusted."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron.core._kernels._adapters import deep_ep, sample
from megatron.core._parallel import comm
from megatron.core._parallel.comm import Group, Pending
from megatron.core._parallel.nodes import Spread
from megatron.core.transformer._moe_features import expert_channels
from megatron.core.transformer.moe._round_trip import Hop, RoundTrip
from megatron.core.transformer.transformer_config import TransformerConfig

_buffers: dict[tuple[Group, deep_ep.Job], Any] = {}
"""None where DeepEP cannot run, or has failed the comparison."""


def is_asked_for(c: TransformerConfig) -> bool:
    is_named = c.moe_enable_deepep or c.moe_flex_dispatcher_backend == "deepep"
    return c.moe_token_dispatcher_type == "flex" and is_named


def job_of(c: TransformerConfig, local_experts: int, spread: Spread | None) -> deep_ep.Job:
    return deep_ep.Job(
        dtype=c.params_dtype,
        has_fp64_weights=c.moe_router_dtype == "fp64",
        hidden=expert_channels(c),
        topk=c.moe_router_topk,
        local_experts=local_experts,
        sharers=c.expert_tensor_parallel_size,
        spread=spread,
        multiprocessors=c.moe_flex_dispatcher_num_sms or c.moe_deepep_num_sms,
    )


def passed_over(reason: str) -> str:
    return f"DeepEP is not used, and the alltoall dispatcher runs: {reason}"


def first_reason(own: str | None, group: Group) -> str | None:
    """Agree on it, as all ranks must go the same way. This is a collective."""
    return next(filter(None, comm.all_gather_objects(own, group)), None)


class DeepEPTrip(RoundTrip):
    """Its dispatch takes rows there and its combine sums them back, so each is the other's backward."""

    loads: list[int]
    """The choices of each of this rank's experts, once the tokens are on their way."""

    def __init__(self, hop: Hop, expert_ids: Tensor, buffer: Any) -> None:
        super().__init__(hop, expert_ids)
        self._buffer = buffer

    def send_tokens(self, tokens: Tensor, probs: Tensor, group: Group) -> Pending:
        ids = self.expert_ids.pop().to(deep_ep.id_dtype(tokens.device)).contiguous()
        experts = self.hop.ranks.owners * self.hop.ranks.local_experts
        by_rank, by_node, by_expert, visits, _ = self._buffer.get_dispatch_layout(ids, experts)
        rows, local_ids, weights, self.loads, self._handle, sent = self._buffer.dispatch(
            tokens.contiguous(),
            num_tokens_per_rank=by_rank,
            num_tokens_per_rdma_rank=by_node,
            is_token_in_rank=visits,
            num_tokens_per_expert=by_expert,
            topk_idx=ids,
            topk_weights=probs.contiguous(),
            async_finish=True,
        )

        def arrive() -> tuple[Tensor, Tensor]:
            sent.current_stream_wait()
            self.expert_ids.append(local_ids.long())
            return rows, weights

        return Pending(arrive)

    def return_results(self, results: Tensor, group: Group) -> Pending:
        sums, _, sent = self._buffer.combine(results.contiguous(), self._handle, async_finish=True)
        return _after(sent, sums)

    def send_gradient(self, grad: Tensor, group: Group) -> Pending:
        rows, *_, sent = self._buffer.dispatch(grad.contiguous(), self._handle, async_finish=True)
        return _after(sent, rows)

    def return_gradients(self, d_rows: Tensor, d_probs: Tensor, group: Group) -> Pending:
        d_tokens, d_weights, sent = self._buffer.combine(
            d_rows.contiguous(), self._handle, d_probs.contiguous(), async_finish=True
        )
        return _after(sent, (d_tokens, d_weights))


def _after(event: Any, result: Any) -> Pending:
    def arrive() -> Any:
        event.current_stream_wait()
        return result

    return Pending(arrive)


def proved_buffer(job: deep_ep.Job, hop: Hop, expert_ids: Tensor, our_trip: Callable[[], RoundTrip]) -> Any:
    """Return DeepEP's buffer, or None. The first call is a collective, which tries it on `expert_ids`."""
    key = hop.group, job
    if key not in _buffers:
        _buffers[key], reason = _prove(job, hop, expert_ids, our_trip)
        if reason and comm.rank(hop.group) == 0:
            logging.getLogger("megatron").warning(passed_over(reason))
    return _buffers[key]


def _prove(
    job: deep_ep.Job, hop: Hop, expert_ids: Tensor, our_trip: Callable[[], RoundTrip]
) -> tuple[Any, str | None]:
    if reason := first_reason(deep_ep.obstacle(job, expert_ids.device), hop.group):
        return None, reason
    expected, buffer = _trial(our_trip(), job), None
    try:
        buffer = deep_ep.shared_buffer(hop.group, job.hidden, job.multiprocessors, expert_ids.device)
        trip = DeepEPTrip(hop, expert_ids, buffer)
        found = _trial(trip, job) | {"counts": torch.tensor(trip.loads)}
    except (AssertionError, RuntimeError) as error:
        reason = f"its first use raised {error!r}"
    else:
        wrong = [name for name in expected if not torch.equal(found[name].cpu(), expected[name].cpu())]
        reason = f"on its first use its {wrong[0]} differed from ours" if wrong else None
    reason = first_reason(reason, hop.group)
    return None if reason else buffer, reason


def _trial(trip: RoundTrip, job: deep_ep.Job) -> dict[str, Tensor]:
    """Make all four journeys with small whole numbers, whose sums are exact in any order of the rows."""
    ids, group = trip.expert_ids[0], trip.hop.group
    shape = len(ids), job.hidden
    tokens, grad = (x.roll(comm.rank(group), 1).sign() for x in sample(ids.device, job.dtype, shape, shape))
    (probs,) = sample(ids.device, torch.float32, tuple(ids.shape))
    rows, weights = trip.send_tokens(tokens, probs, group).wait()
    local_ids = trip.expert_ids.pop()
    is_local = (local_ids >= 0) & (local_ids < job.local_experts)
    factors = (((local_ids + trip.hop.first_expert) * is_local).sum(1, keepdim=True) % 3 + 1).to(job.dtype)
    results = trip.return_results(rows * factors, group).wait()
    d_results = trip.send_gradient(grad, group).wait()
    d_tokens, d_probs = trip.return_gradients(d_results * factors + rows, weights * is_local, group).wait()
    return {
        "results": results,
        "gradients of the tokens": d_tokens,
        "gradients of the routing weights": d_probs,
        "counts": torch.bincount(local_ids[is_local], minlength=job.local_experts),
    }
