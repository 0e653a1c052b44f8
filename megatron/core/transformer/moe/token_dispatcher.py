"""Getting tokens to the ranks that hold their experts, and the results back.

The dispatchers run on `tp_ep`. A token travels to a rank at most once, with all its choices, and comes
back as that rank's weighted sum. Each reads one small tensor back from the device per layer. FP8's products
and replicas of experts take each expert's rows on the host, so those counts then come with the same read.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from megatron.core import parallel_state
from megatron.core._kernels._adapters.deep_ep import Job
from megatron.core._kernels._experts_types import Assignments
from megatron.core._kernels.dispatch import ExpertRanks, Message, new_route
from megatron.core._parallel import comm
from megatron.core._parallel.comm import Group, Pending
from megatron.core._parallel.transfers import Transfer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import _kernel_cases
from megatron.core.transformer.moe import _deep_ep
from megatron.core.transformer.moe._round_trip import AllToAllTrip, Hop, RowCounts
from megatron.core.transformer.moe._routing import Routing
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["MoEAllGatherTokenDispatcher", "MoEAlltoAllTokenDispatcher", "MoEFlexTokenDispatcher"]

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
        has_spare_slots = num_local_experts * comm.size(self._groups.ep) != config.num_moe_experts
        self._counts_by_expert = bool(config.fp8) or has_spare_slots

    def forward(self, tokens: Tensor, routing: Routing) -> _Finish:
        """Start sending `tokens` [T, h]. Other work can overlap until the result is called."""
        if comm.size(self._groups.tp_ep) == 1:
            return lambda experts: experts(tokens, routing, None)
        return self._send(tokens, routing)

    def _send(self, tokens: Tensor, routing: Routing) -> _Finish:
        raise NotImplementedError


class MoEAllGatherTokenDispatcher(_Dispatcher):
    """Sends every token to every rank that has experts. All ranks must bring the same number.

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
            if self._counts_by_expert:
                assignments: Assignments = _loads(received.experts, self.num_local_experts).tolist()
            else:
                assignments = int((received.experts // self.num_local_experts == 0).sum())
            results = experts(rows.wait(), received, assignments)
            return Transfer(results, group, comm.start_reduce_scatter, comm.start_all_gather).wait()

        return finish


class MoEAlltoAllTokenDispatcher(_Dispatcher):
    """Sends a token only to the ranks that hold one of its experts.

    Forward makes three all-to-alls: the counts, the rows with their choices, and the results. Backward makes
    two: the results' gradients, and those of the rows with those of their weights.

    Where the ranks span nodes, the rows make two hops. A token crosses to a node once, to the rank that has
    the sender's place there. That rank passes it on to the owners, and returns the sum of their results.
    """

    def __init__(
        self,
        num_local_experts: int,
        local_expert_indices: Sequence[int],
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection | None = None,
    ) -> None:
        super().__init__(num_local_experts, local_expert_indices, config, pg_collection)
        groups = self._groups
        if comm.size(groups.tp_ep) > 1:
            ranks = _expert_ranks(num_local_experts, groups)
            self._direct = Hop(groups.tp_ep, ranks, self.local_expert_indices[0])
            self._by_node = _hops_by_node(self._direct, groups) if config.moe_one_copy_per_node else None
            request = _kernel_cases.dispatch(config, ranks, comm.size(groups.ep_in_node))
            self.kernel = _kernel_cases.choose(config, request)

    def _send(self, tokens: Tensor, routing: Routing) -> _Finish:
        kernel = "torch" if routing.probs.dtype == torch.float64 else self.kernel.name_for(tokens)
        if self._by_node:
            return self._send_by_node(tokens, routing, kernel, *self._by_node)
        trip, assignments = self._direct_trip(routing.experts, kernel)
        outward = trip.start(tokens, routing.probs)
        return lambda experts: trip.bring_back(experts(*trip.arrival(outward), assignments))

    def _direct_trip(self, expert_ids: Tensor, kernel: str) -> tuple[AllToAllTrip, Assignments]:
        route = new_route(expert_ids, self._direct.ranks, kernel)
        outward, inward = self._exchange(self._with_loads(route.counts, expert_ids))
        rows = RowCounts(outward[0], inward[0])
        return AllToAllTrip(self._direct, expert_ids, route, rows), self._assignments(inward)

    def _send_by_node(
        self, tokens: Tensor, routing: Routing, kernel: str, across: Hop, within: Hop
    ) -> _Finish:
        route = new_route(routing.experts, across.ranks, kernel)
        direct_counts = new_route(routing.experts, self._direct.ranks, kernel).counts
        to_ranks = self._with_loads(direct_counts, routing.experts)
        rows_across, rows_within, assignments = self._count_both_hops(to_ranks, route.counts, within.group)
        trip = AllToAllTrip(across, routing.experts, route, rows_across)
        outward = trip.start(tokens, routing.probs)

        def finish(experts: _Experts) -> Tensor:
            rows, choices = trip.arrival(outward)
            onward_route = new_route(choices.experts, within.ranks, kernel)
            onward = AllToAllTrip(within, choices.experts, onward_route, rows_within)
            rows, choices = onward.arrival(onward.start(rows, choices.probs))
            return trip.bring_back(onward.bring_back(experts(rows, choices, assignments)))

        return finish

    def _count_both_hops(
        self, to_ranks: Tensor, to_nodes: Tensor, node: Group
    ) -> tuple[RowCounts, RowCounts, Assignments]:
        """Tell each rank also the rows for its node and for each rank there, as it may pass them on."""
        size, place, own = comm.size(node), comm.rank(node), to_ranks.shape[1]
        for_relays = torch.cat([to_nodes[:, :1], to_ranks[:, 0].unflatten(0, (-1, size))], dim=1)
        outward, inward = self._exchange(
            torch.cat([to_ranks, for_relays.repeat_interleave(size, dim=0)], dim=1)
        )
        across = RowCounts(sent=outward[own][::size], received=inward[own][place::size])
        within = RowCounts(
            sent=[sum(to_neighbour[place::size]) for to_neighbour in inward[own + 1 :]],
            received=[sum(inward[0][relay::size]) for relay in range(size)],
        )
        return across, within, self._assignments(inward[:own])

    def _with_loads(self, counts: Tensor, expert_ids: Tensor) -> Tensor:
        """To a route's rows and choices for each rank, add the choices of each expert, if they are needed."""
        if not self._counts_by_expert:
            return counts
        ranks = self._direct.ranks
        by_owner = _loads(expert_ids, ranks.owners * ranks.local_experts).view(ranks.owners, -1)
        return torch.cat([counts, ranks.by_rank(by_owner)], dim=1)

    def _exchange(self, counts: Tensor) -> tuple[list[list[int]], list[list[int]]]:
        """Send each rank its row of `counts`. Read the columns of those sent, and of those received."""
        one_each = [1] * len(counts)
        incoming = comm.start_all_to_all(counts, one_each, one_each, self._groups.tp_ep).wait()
        outward, inward = torch.stack([counts.T, incoming.T]).tolist()
        return outward, inward

    def _assignments(self, inward: list[list[int]]) -> Assignments:
        return [sum(loads) for loads in inward[2:]] if self._counts_by_expert else sum(inward[1])


class MoEFlexTokenDispatcher(MoEAlltoAllTokenDispatcher):
    """Sends tokens by DeepEP where that can run and proves right on first use, and else by the all-to-all."""

    def _send(self, tokens: Tensor, routing: Routing) -> _Finish:
        buffer = self._deep_ep_buffer(tokens, routing) if _deep_ep.is_asked_for(self.config) else None
        if buffer is None:
            return super()._send(tokens, routing)
        trip = _deep_ep.DeepEPTrip(self._direct, routing.experts, buffer)
        outward = trip.start(tokens, routing.probs)
        assignments = trip.loads if self._counts_by_expert else sum(trip.loads)
        return lambda experts: trip.bring_back(experts(*trip.arrival(outward), assignments))

    def _deep_ep_buffer(self, tokens: Tensor, routing: Routing) -> Any:
        has_fp64_weights, topk = routing.probs.dtype == torch.float64, routing.experts.shape[1]
        job = replace(self._job, dtype=tokens.dtype, has_fp64_weights=has_fp64_weights, topk=topk)
        return _deep_ep.proved_buffer(
            job, self._direct, routing.experts, lambda: self._direct_trip(routing.experts, "torch")[0]
        )

    @cached_property
    def _job(self) -> Job:
        spread = parallel_state.nodes().spread_of([comm.members(self._groups.tp_ep)])
        return _deep_ep.job_of(self.config, self.num_local_experts, spread)


def dispatcher_class(config: TransformerConfig) -> type[_Dispatcher]:
    if _kernel_cases.gathers_tokens(config):
        return MoEAllGatherTokenDispatcher
    if config.moe_token_dispatcher_type == "flex":
        return MoEFlexTokenDispatcher
    return MoEAlltoAllTokenDispatcher


def _loads(expert_ids: Tensor, experts: int) -> Tensor:
    """Count how often each of 0..experts-1 is chosen. `bincount` would wait for the device."""
    places = expert_ids.flatten().clamp(-1, experts).add_(1)
    ones = places.new_ones(()).expand_as(places)
    return places.new_zeros(experts + 2).scatter_add_(0, places, ones)[1:-1]


def _expert_ranks(local_experts: int, groups: ProcessGroupCollection) -> ExpertRanks:
    sharers, everyone = comm.members(groups.expt_tp), comm.members(groups.tp_ep)
    adjoin = everyone.index(sharers[-1]) - everyone.index(sharers[0]) == len(sharers) - 1
    return ExpertRanks(local_experts, comm.size(groups.ep), len(sharers), adjoin)


def _hops_by_node(direct: Hop, groups: ProcessGroupCollection) -> tuple[Hop, Hop] | None:
    """Split a hop into one across the nodes and one within a node, if the groups for that are given."""
    everyone, neighbours = comm.members(direct.group), comm.members(groups.ep_in_node)
    size = len(neighbours)
    node, place = divmod(comm.rank(direct.group), size)
    are_its_parts = (  # A user's own collection may have replaced `tp_ep` alone.
        neighbours == everyone[node * size : (node + 1) * size]
        and comm.members(groups.ep_across_nodes) == everyone[place::size]
    )
    if not are_its_parts or not (split := direct.ranks.by_node(size)):
        return None
    of_nodes, of_neighbours = split
    first_here = direct.first_expert % of_nodes.local_experts
    return (
        Hop(groups.ep_across_nodes, of_nodes, direct.first_expert - first_here),
        Hop(groups.ep_in_node, of_neighbours, first_here, overlaps=False),
    )
