"""Getting tokens to the ranks that hold their experts, and the results back.

Both dispatchers run on `tp_ep`. A token travels to a rank at most once, with all its choices, and comes
back as that rank's weighted sum. Each reads one small tensor back from the device per layer. FP8's products
take each expert's rows on the host, so those counts then come with the same read.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from megatron.core import parallel_state
from megatron.core._kernels._experts_types import Assignments
from megatron.core._kernels.dispatch import ExpertRanks, Message, TorchRoute, new_route
from megatron.core._parallel import comm
from megatron.core._parallel.comm import Group, Pending
from megatron.core._parallel.transfers import Transfer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import _kernel_cases
from megatron.core.transformer.moe._routing import Routing
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["MoEAllGatherTokenDispatcher", "MoEAlltoAllTokenDispatcher"]

_Experts = Callable[[Tensor, Routing, Assignments], Tensor]
_Finish = Callable[[_Experts], Tensor]
"""Waits for the tokens, runs this rank's experts on them, and returns the combined [T, h] result."""


class _Dispatcher(nn.Module):
    def __init__(
        self,
        num_local_experts: int,
        local_expert_indices: Sequence[int],
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection | None = None,
    ) -> None:
        super().__init__()
        self.config, self.num_local_experts = config, num_local_experts
        self.local_expert_indices = list(local_expert_indices)
        self._groups = pg_collection or parallel_state.default_groups()

    def forward(self, tokens: Tensor, routing: Routing) -> _Finish:
        """Start sending `tokens` [T, h]. Other work can overlap until the result is called."""
        if comm.size(self._groups.tp_ep) == 1:
            return lambda experts: experts(tokens, routing, None)
        return self._send(tokens, routing)

    def _send(self, tokens: Tensor, routing: Routing) -> _Finish:
        raise NotImplementedError


class MoEAllGatherTokenDispatcher(_Dispatcher):
    """Every rank sees every token. All ranks must bring the same number.

    The choices travel just ahead of the tokens. The host counts them while the tokens are on their way, and
    the experts read the tokens where they arrive, with no copy.
    """

    def _send(self, tokens: Tensor, routing: Routing) -> _Finish:
        group, topk = self._groups.tp_ep, routing.experts.shape[1]
        layout = Message((topk, routing.probs.dtype), (topk, torch.int32))
        expert_ids = [routing.experts]  # They have no gradient, so autograd need not see or keep them.

        def send_choices(probs: Tensor, group: Group) -> Pending:
            sending = comm.start_all_gather(layout.of(probs, expert_ids.pop()), group)
            return Pending(lambda: receive_choices(sending.wait()))

        def receive_choices(message: Tensor) -> Tensor:
            probs, ids = layout.fields(message)
            expert_ids.append(ids.long().sub_(self.local_expert_indices[0]))
            return probs.clone(memory_format=torch.contiguous_format)

        choices = Transfer(routing.probs, group, send_choices, comm.start_reduce_scatter)
        rows = Transfer(tokens, group, comm.start_all_gather, comm.start_reduce_scatter)

        def finish(experts: _Experts) -> Tensor:
            probs = choices.wait()
            received = Routing(expert_ids.pop(), probs)
            if self.config.fp8:
                assignments: Assignments = _loads(received.experts, self.num_local_experts).tolist()
            else:
                assignments = int((received.experts // self.num_local_experts == 0).sum())
            results = experts(rows.wait(), received, assignments)
            return Transfer(results, group, comm.start_reduce_scatter, comm.start_all_gather).wait()

        return finish


class MoEAlltoAllTokenDispatcher(_Dispatcher):
    """A token goes only to the ranks that hold one of its experts.

    Forward makes three all-to-alls: the counts, the rows with their choices, and the results. Backward makes
    two: the results' gradients, and those of the rows with those of their weights.
    """

    def __init__(
        self,
        num_local_experts: int,
        local_expert_indices: Sequence[int],
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection | None = None,
    ) -> None:
        super().__init__(num_local_experts, local_expert_indices, config, pg_collection)
        if comm.size(self._groups.tp_ep) > 1:
            self._ranks = ranks = _expert_ranks(num_local_experts, self._groups)
            self.kernel = _kernel_cases.choose(
                config, _kernel_cases.dispatch(config, ranks.owners, ranks.sharers)
            )

    def _send(self, tokens: Tensor, routing: Routing) -> _Finish:
        group, ranks = self._groups.tp_ep, self._ranks
        kernel = "torch" if routing.probs.dtype == torch.float64 else self.kernel.name_for(tokens)
        route = new_route(routing.experts, ranks, kernel)
        sent, received, assignments = self._exchange_counts(route.counts, routing.experts)
        route.place(sum(sent))
        trip = _RoundTrip(route, sent, received, routing.experts, self.local_expert_indices[0])
        outward = Transfer((tokens, routing.probs), group, trip.send_tokens, trip.return_gradients)

        def finish(experts: _Experts) -> Tensor:
            rows, probs = outward.wait()
            results = experts(rows, Routing(trip.expert_ids.pop(), probs), assignments)
            return Transfer(results, group, trip.return_results, trip.send_gradient).wait()

        return finish

    def _exchange_counts(
        self, counts: Tensor, expert_ids: Tensor
    ) -> tuple[list[int], list[int], Assignments]:
        """Count the rows to send to each rank, those to receive, and the choices of our experts in them."""
        ranks = self._ranks
        if self.config.fp8:
            by_owner = _loads(expert_ids, ranks.owners * ranks.local_experts).view(ranks.owners, -1)
            counts = torch.cat([counts, ranks.by_rank(by_owner)], dim=1)
        one_each = [1] * ranks.size
        incoming = comm.start_all_to_all(counts, one_each, one_each, self._groups.tp_ep).wait()
        outward, inward = torch.stack([counts.T, incoming.T]).tolist()
        sent, received, choices = outward[0], inward[0], inward[1]
        if self.config.fp8:
            return sent, received, [sum(loads) for loads in inward[2:]]
        return sent, received, sum(choices)


def _loads(expert_ids: Tensor, experts: int) -> Tensor:
    """Count how often each of 0..experts-1 is chosen. `bincount` would wait for the device."""
    places = expert_ids.flatten().clamp(-1, experts).add_(1)
    return places.new_zeros(experts + 2).scatter_add_(0, places, places.new_ones(()).expand_as(places))[1:-1]


def _expert_ranks(local_experts: int, groups: ProcessGroupCollection) -> ExpertRanks:
    sharers, everyone = comm.members(groups.expt_tp), comm.members(groups.tp_ep)
    adjoin = everyone.index(sharers[-1]) - everyone.index(sharers[0]) == len(sharers) - 1
    return ExpertRanks(local_experts, comm.size(groups.ep), len(sharers), adjoin)


class _RoundTrip:
    """The four journeys of one micro-batch's rows, in the order in which they are made."""

    def __init__(
        self, route: TorchRoute, sent: list[int], received: list[int], expert_ids: Tensor, first_expert: int
    ) -> None:
        self._route, self._sent, self._received = route, sent, received
        self._first_expert = first_expert
        self.expert_ids = [expert_ids]
        """Those to send, later those received. They are taken out when used, so backward keeps neither."""

    def send_tokens(self, tokens: Tensor, probs: Tensor, group: Group) -> Pending:
        topk = probs.shape[1]
        layout = Message((tokens.shape[1], tokens.dtype), (topk, probs.dtype), (topk, torch.int32))
        sending = self._there(self._route.pack_tokens(layout, [tokens, probs, self.expert_ids.pop()]), group)

        def arrive() -> tuple[Tensor, Tensor]:
            rows, weights, expert_ids = self._route.unpack(layout, sending.wait(), self._first_expert)
            self.expert_ids.append(expert_ids)
            return rows, weights

        return Pending(arrive)

    def return_results(self, results: Tensor, group: Group) -> Pending:
        sending = self._back(results, group)
        return Pending(lambda: self._route.combine(sending.wait()))

    def send_gradient(self, grad: Tensor, group: Group) -> Pending:
        return self._there(self._route.gather(grad), group)

    def return_gradients(self, d_rows: Tensor, d_probs: Tensor, group: Group) -> Pending:
        hidden, dtype = d_rows.shape[1], d_rows.dtype
        layout = Message((hidden, dtype), (d_probs.shape[1], d_probs.dtype))
        sending = self._back(self._route.pack(layout, [d_rows, d_probs]), group)

        def arrive() -> tuple[Tensor, Tensor]:
            message = sending.wait()
            # Summing a few columns that mean nothing is cheaper than copying the others out first.
            d_tokens = self._route.combine(message.view(dtype))[:, :hidden]
            return d_tokens, self._route.combine(layout.fields(message)[1])

        return Pending(arrive)

    def _there(self, rows: Tensor, group: Group) -> Pending:
        return comm.start_all_to_all(rows, self._sent, self._received, group)

    def _back(self, rows: Tensor, group: Group) -> Pending:
        return comm.start_all_to_all(rows, self._received, self._sent, group)
