"""Getting tokens to the ranks that hold their experts, and the results back.

Both dispatchers run on `tp_ep`. A token travels to a rank at most once, with all its choices, and comes
back as that rank's weighted sum. Each reads one small tensor back from the device per layer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.core import _comm, _transfers, parallel_state
from megatron.core._transfers import Transfer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe._routing import NOWHERE, Routing
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["MoEAllGatherTokenDispatcher", "MoEAlltoAllTokenDispatcher"]

_Experts = Callable[[Tensor, Routing, int | None], Tensor]
_Finish = Callable[[_Experts], Tensor]
"""Waits for the tokens, runs this rank's experts on them, and returns the combined [T, h] result."""


class _Dispatcher:
    def __init__(
        self,
        num_local_experts: int,
        local_expert_indices: Sequence[int],
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection | None = None,
    ) -> None:
        self.config, self.num_local_experts = config, num_local_experts
        self.local_expert_indices = list(local_expert_indices)
        self._groups = pg_collection or parallel_state._default_groups()

    def __call__(self, tokens: Tensor, routing: Routing) -> _Finish:
        """Start sending `tokens` [T, h]. Other work can overlap until the result is called."""
        if _comm.size(self._groups.tp_ep) == 1:
            return lambda experts: experts(tokens, routing, None)
        return self._send(tokens, routing)

    def _send(self, tokens: Tensor, routing: Routing) -> _Finish:
        raise NotImplementedError

    def _pack(self, routing: Routing) -> Tensor:
        """One tensor, so that choices and weights cost one collective. fp32 holds expert numbers exactly."""
        return torch.cat([routing.experts.to(routing.probs.dtype), routing.probs], dim=1)

    def _unpack(self, packed: Tensor) -> Routing:
        """With this rank's experts numbered from 0."""
        experts, probs = packed.chunk(2, dim=1)
        return Routing(experts.detach().long() - self.local_expert_indices[0], probs)


class MoEAllGatherTokenDispatcher(_Dispatcher):
    """Every rank sees every token. All ranks must bring the same number."""

    def _send(self, tokens: Tensor, routing: Routing) -> _Finish:
        group = self._groups.tp_ep
        received = self._unpack(_transfers.all_gather(self._pack(routing), group))
        assignments = int(((received.experts >= 0) & (received.experts < self.num_local_experts)).sum())
        transfer = Transfer(tokens, group, _comm.start_all_gather, _comm.start_reduce_scatter)
        return lambda experts: _transfers.reduce_scatter(
            experts(transfer.wait(), received, assignments), group
        )


class MoEAlltoAllTokenDispatcher(_Dispatcher):
    """A token goes only to the ranks that hold one of its experts."""

    def _send(self, tokens: Tensor, routing: Routing) -> _Finish:
        group, ranks = self._groups.tp_ep, _comm.size(self._groups.tp_ep)
        owners = torch.where(routing.experts == NOWHERE, NOWHERE, routing.experts // self.num_local_experts)
        choices = self._for_each_rank(_counts(owners, _comm.size(self._groups.ep)))
        wanted = choices > 0
        outgoing = torch.stack([wanted.sum(1), choices.sum(1)], dim=1)
        incoming = _comm.start_all_to_all(outgoing, [1] * ranks, [1] * ranks, group).wait()
        (sent, _), (received, assignments) = torch.stack([outgoing.T, incoming.T]).tolist()
        rows = wanted.flatten().nonzero_static(size=sum(sent)).flatten() % max(len(tokens), 1)
        packed = Transfer.all_to_all(self._pack(routing).index_select(0, rows), sent, received, group)
        transfer = Transfer.all_to_all(tokens.index_select(0, rows), sent, received, group)

        def finish(experts: _Experts) -> Tensor:
            results = experts(transfer.wait(), self._unpack(packed.wait()), sum(assignments))
            returned = Transfer.all_to_all(results, received, sent, group).wait()
            return _AddRows.apply(returned, rows, len(tokens))

        return finish

    def _for_each_rank(self, by_ep_rank: Tensor) -> Tensor:
        """One row for each rank of `ep` to one for each rank of `tp_ep`, whichever axis is the faster."""
        sharers = _comm.members(self._groups.expt_tp)
        everyone = _comm.members(self._groups.tp_ep)
        if everyone.index(sharers[-1]) - everyone.index(sharers[0]) == len(sharers) - 1:
            return by_ep_rank.repeat_interleave(len(sharers), dim=0)
        return by_ep_rank.repeat(len(sharers), 1)


class _AddRows(torch.autograd.Function):
    """`index_add` onto zeros. Torch's own keeps all of `results` for backward, only to read its shape."""

    @staticmethod
    def forward(ctx: Any, results: Tensor, rows: Tensor, tokens: int) -> Tensor:
        ctx.save_for_backward(rows)
        return results.new_zeros(tokens, results.shape[1]).index_add_(0, rows, results)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


def _counts(owners: Tensor, ranks: int) -> Tensor:
    """[ranks, T]: how many of each token's choices each rank holds."""
    table = owners.new_zeros(ranks + 1, len(owners))
    return table.scatter_add_(0, owners.T + 1, torch.ones_like(owners.T))[1:]
