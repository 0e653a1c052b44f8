"""One micro-batch's rows on their way to other ranks and back, and their gradients likewise."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.core._kernels.dispatch import ExpertRanks, Message, TorchRoute
from megatron.core._parallel import comm
from megatron.core._parallel.comm import Group, Pending
from megatron.core._parallel.transfers import Transfer
from megatron.core.transformer.moe._routing import Routing


class Hop(NamedTuple):
    """One all-to-all of the way to the experts."""

    group: Group
    ranks: ExpertRanks
    first_expert: int
    """The expert numbers that arrive are counted from this one, the first that this rank answers for."""
    overlaps: bool = True

    def __deepcopy__(self, _: object) -> "Hop":
        """A copied model runs on the same group."""
        return self


class RowCounts(NamedTuple):
    """By the ranks of a hop."""

    sent: list[int]
    received: list[int]


class RoundTrip(ABC):
    """Four journeys, listed in the order in which they are made."""

    def __init__(self, hop: Hop, expert_ids: Tensor) -> None:
        self.hop = hop
        self.expert_ids = [expert_ids]
        """Those to send, later those received. They are taken out when used, so backward keeps neither."""

    def start(self, tokens: Tensor, probs: Tensor) -> Transfer:
        group, overlaps = self.hop.group, self.hop.overlaps
        return Transfer((tokens, probs), group, self.send_tokens, self.return_gradients, overlaps)

    def arrival(self, started: Transfer) -> tuple[Tensor, Routing]:
        rows, probs = started.wait()
        return rows, Routing(self.expert_ids.pop(), probs)

    def bring_back(self, results: Tensor) -> Tensor:
        """Return each row's result to its sender, and sum those of each token there."""
        group, overlaps = self.hop.group, self.hop.overlaps
        return Transfer(results, group, self.return_results, self.send_gradient, overlaps).wait()

    @abstractmethod
    def send_tokens(self, tokens: Tensor, probs: Tensor, group: Group) -> Pending: ...

    @abstractmethod
    def return_results(self, results: Tensor, group: Group) -> Pending: ...

    @abstractmethod
    def send_gradient(self, grad: Tensor, group: Group) -> Pending: ...

    @abstractmethod
    def return_gradients(self, d_rows: Tensor, d_probs: Tensor, group: Group) -> Pending: ...


class AllToAllTrip(RoundTrip):
    def __init__(self, hop: Hop, expert_ids: Tensor, route: TorchRoute, rows: RowCounts) -> None:
        super().__init__(hop, expert_ids)
        self._route, self._rows = route, rows
        route.place(sum(rows.sent))

    def send_tokens(self, tokens: Tensor, probs: Tensor, group: Group) -> Pending:
        topk = probs.shape[1]
        layout = Message((tokens.shape[1], tokens.dtype), (topk, probs.dtype), (topk, torch.int32))
        sending = self._there(self._route.pack_tokens(layout, [tokens, probs, self.expert_ids.pop()]), group)

        def arrive() -> tuple[Tensor, Tensor]:
            rows, weights, expert_ids = self._route.unpack(layout, sending.wait(), self.hop.first_expert)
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
        return comm.start_all_to_all(rows, self._rows.sent, self._rows.received, group)

    def _back(self, rows: Tensor, group: Group) -> Pending:
        return comm.start_all_to_all(rows, self._rows.received, self._rows.sent, group)
