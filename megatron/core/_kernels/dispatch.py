"""Which rows a rank sends to the ranks of its tokens' experts, and how the answers are summed.

A token becomes one row for each rank that it visits. Rows are ordered by rank, then by token. Each token
sums its own rows in rank order, in at least fp32, so no result depends on the order of atomic additions.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.core._kernels._optional import triton_kernels

_ALIGNMENT = 16  # Bytes.
_WORD = torch.int64


@dataclass(frozen=True)
class ExpertRanks:
    """How the experts lie on the ranks of a group."""

    local_experts: int
    owners: int
    """The expert-parallel size."""
    sharers: int = 1
    """The expert-tensor-parallel size: so many ranks hold a slice of each expert."""
    sharers_adjoin: bool = True
    """Whether those ranks follow each other in the group, or lie `owners` apart."""

    @property
    def size(self) -> int:
        return self.owners * self.sharers

    def by_rank(self, by_owner: Tensor) -> Tensor:
        """Map [owners, n] to [ranks, n]."""
        if self.sharers == 1:
            return by_owner
        if self.sharers_adjoin:
            return by_owner.repeat_interleave(self.sharers, dim=0)
        return by_owner.repeat(self.sharers, 1)

    def by_node(self, ranks_per_node: int) -> "tuple[ExpertRanks, ExpertRanks] | None":
        """Say how the experts lie on the nodes, and how those of one node lie on its ranks.

        None if there is no such second hop: for one node, one rank on each, or nodes that hold unlike parts.
        """
        fastest = self.sharers if self.sharers_adjoin else self.owners
        fastest_here = min(fastest, ranks_per_node)
        is_regular = self.size % ranks_per_node == 0 and max(fastest, ranks_per_node) % fastest_here == 0
        if not is_regular or ranks_per_node in (1, self.size):
            return None
        sharers = fastest_here if self.sharers_adjoin else ranks_per_node // fastest_here
        owners, adjoin = ranks_per_node // sharers, self.sharers_adjoin
        return (
            ExpertRanks(self.local_experts * owners, self.owners // owners, self.sharers // sharers, adjoin),
            ExpertRanks(self.local_experts, owners, sharers, adjoin),
        )


class Message:
    """The layout of a matrix whose rows each hold a row of several others, bit for bit.

    `fields` are their widths and dtypes. Each starts at a multiple of 16 bytes, and so does each row.
    """

    def __init__(self, *fields: tuple[int, torch.dtype]) -> None:
        self.row_bytes = 0
        self._places: list[tuple[torch.dtype, slice]] = []
        for width, dtype in fields:
            first = self.row_bytes // dtype.itemsize
            self._places.append((dtype, slice(first, first + width)))
            self.row_bytes += -(-width * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT

    def empty(self, rows: int, device: torch.device) -> Tensor:
        return torch.empty(rows, self.row_bytes // _WORD.itemsize, dtype=_WORD, device=device)

    def fields(self, message: Tensor) -> list[Tensor]:
        """List views of the matrices in `message`."""
        return [message.view(dtype)[:, columns] for dtype, columns in self._places]

    def of(self, *matrices: Tensor) -> Tensor:
        message = self.empty(len(matrices[0]), matrices[0].device)
        for field, matrix in zip(self.fields(message), matrices, strict=True):
            field.copy_(matrix)
        return message


class TorchRoute:
    """The rows of one micro-batch, from expert numbers [T, k], of which those out of range go nowhere."""

    counts: Tensor
    """[ranks, 2]: the rows for each rank, and the choices of its experts in them."""

    def __init__(self, expert_ids: Tensor, ranks: ExpertRanks) -> None:
        self._tokens = len(expert_ids)
        places = (expert_ids.T // ranks.local_experts).clamp_(-1, ranks.owners).add_(1)
        table = torch.zeros(2 + ranks.owners, self._tokens, dtype=torch.int32, device=places.device)
        table.scatter_add_(0, places, table.new_ones(()).expand_as(places))
        choices = ranks.by_rank(table[1:-1])  # The outer rows have counted those that go nowhere.
        self._visits = choices > 0
        self.counts = torch.stack([self._visits.sum(1), choices.sum(1)], dim=1)

    def place(self, rows: int) -> None:
        """Number the rows. `rows` is the sum of `counts[:, 0]`, which the caller has read."""
        self._token_of_row = self._visits.nonzero_static(size=rows)[:, 1].contiguous()
        del self._visits
        sorted_tokens, self._rows_by_token = self._token_of_row.sort(stable=True)
        tokens = torch.arange(self._tokens, device=sorted_tokens.device)
        self._starts = torch.searchsorted(sorted_tokens, tokens)

    def gather(self, tokens: Tensor) -> Tensor:
        """Give each row its token: [T, n] to [rows, n]."""
        return tokens.index_select(0, self._token_of_row)

    def combine(self, rows: Tensor) -> Tensor:
        """Sum each token's rows: [rows, n] to [T, n]."""
        return F.embedding_bag(self._rows_by_token, rows, self._starts, mode="sum")

    def pack(self, layout: Message, matrices: Sequence[Tensor]) -> Tensor:
        """Build a message of `matrices` as they are."""
        return layout.of(*matrices)

    def pack_tokens(self, layout: Message, matrices: Sequence[Tensor]) -> Tensor:
        """Build a message of the rows of `matrices`, which have one for each token."""
        return self.gather(layout.of(*matrices))

    def unpack(self, layout: Message, message: Tensor, first_expert: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return contiguous rows, weights and int64 expert numbers, the last counted from `first_expert`."""
        rows, probs, expert_ids = layout.fields(message)
        dense = torch.contiguous_format
        local_ids = expert_ids.long().sub_(first_expert)
        return rows.clone(memory_format=dense), probs.clone(memory_format=dense), local_ids


def new_route(expert_ids: Tensor, ranks: ExpertRanks, kernel: str) -> TorchRoute:
    kind = triton_kernels("dispatch").TritonRoute if kernel == "triton" else TorchRoute
    return kind(expert_ids, ranks)
