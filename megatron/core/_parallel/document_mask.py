"""An `attention_mask` that keeps documents apart, and takes no memory unless its values are used."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from megatron.core._parallel import comm, context_parallel, packing
from megatron.core._parallel.comm import Group
from megatron.core._parallel.packing import Boundaries


class DocumentMask(Tensor):
    """Bool [b, 1, s / CP, s]: True for later tokens, and for those before the query's document.

    `GPTModel` asks it for its `boundaries` and never looks at its values. To all other code it is an ordinary
    tensor: the first operation on it makes the values, and from then on they count, since it may change them.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _starts: np.ndarray
    _cp: Group
    _dense: Tensor | None

    @staticmethod
    def __new__(cls: type, starts: Tensor, cp: Group, device: torch.device) -> "DocumentMask":
        """Make the mask of this rank's queries.

        `starts` [b, s] has the position at which each token's document begins. Give it on the host.
        """
        rows, length = starts.shape
        shape = rows, 1, sum(map(len, context_parallel.chunks(length, cp))), length
        mask: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=device)
        mask._starts = starts.cpu().numpy().astype(np.int64)
        mask._cp = cp
        mask._dense = None
        return mask

    def boundaries(self, cp: Group) -> Boundaries | None:
        """Describe the mask for a model on `cp`, or return None if only its values can."""
        ranks, rank = comm.size(cp), comm.rank(cp)
        has_these_rows = ranks == comm.size(self._cp) and rank == comm.rank(self._cp)
        if self._dense is not None or not has_these_rows:
            return None
        begins_here = self._starts == np.arange(self._starts.shape[1])
        continues = np.diff(self._starts, prepend=0) == 0
        if not (begins_here | continues).all():
            return None
        return packing.of_documents(self._starts, ranks, rank, self.device)

    def own_rows(self, cp: Group) -> Tensor:
        """Return the rows of this context-parallel rank's queries."""
        if self._dense is not None or comm.size(self._cp) > 1:
            return context_parallel.own_tokens(self.dense(), 2, cp)
        return DocumentMask(torch.from_numpy(self._starts), cp, self.device)

    def dense(self) -> Tensor:
        if self._dense is None:
            starts = torch.from_numpy(self._starts).to(self.device, non_blocking=True)
            keys = torch.arange(starts.shape[1], device=self.device)
            queries = context_parallel.own_tokens(keys, 0, self._cp)
            is_later = keys > queries[:, None]
            is_before_document = keys < starts[:, queries, None]
            self._dense = (is_later | is_before_document)[:, None]
        return self._dense

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return operation(*args, **kwargs)

    # These reach for a tensor's memory without an operation.

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.dense().numpy(force=force)

    def tolist(self) -> list:
        return self.dense().tolist()

    def data_ptr(self) -> int:
        return self.dense().data_ptr()

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.dense().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.dense())
