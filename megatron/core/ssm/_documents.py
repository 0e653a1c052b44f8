"""Where a recurrence has to start again: at each document or packed sequence, or as a caller's mask says."""

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm, context_parallel
from megatron.core._step import microbatches

_ONLY_DOCUMENTS = (
    "Linear attention follows only an attention_mask that is causal, or causal within consecutive documents. "
    "Pass such a mask or None. Padding on the left must be hidden from every token."
)


def places(mask: Tensor | None, tokens: Tensor, cp: comm.Group) -> Tensor | None:
    """Count from 0 in each document of the whole rows, as [s, b or 1]. None stands for one document a row.

    `tokens` is [s / CP, b, any].
    """
    boundaries = microbatches.current().boundaries
    if boundaries is None:
        return None if mask is None else _of_mask(mask, tokens, cp)
    if mask is not None:
        raise UserError("Packed sequences are causal; pass attention_mask=None with packed_seq_params.")
    if len(tokens) != len(boundaries.positions):
        raise UserError(
            f"Linear attention got {len(tokens)} tokens, but the micro-batch's sequences have "
            f"{len(boundaries.positions)} on this rank; give it all of them."
        )
    return boundaries.document_places


def _of_mask(mask: Tensor, tokens: Tensor, cp: comm.Group) -> Tensor:
    """Read the documents off a dense mask. All ranks of `cp` refuse another together; a GPU does not wait."""
    queries, rows = tokens.shape[:2]
    length = queries * comm.size(cp)
    if mask.dtype != torch.bool or mask.shape[1:] != (1, queries, length) or len(mask) not in (1, rows):
        raise UserError(
            f"attention_mask is {mask.dtype} {list(mask.shape)}; give None for "
            f"causal, or bool [b or 1, 1, {queries}, {length}] with True where hidden."
        )
    row = context_parallel.whole_rows(queries, cp, mask.device)
    hidden, positions = mask[:, 0].transpose(0, 1), torch.arange(length, device=mask.device)
    own_places = (~hidden).sum(-1) - 1  # Padding on the left sees nothing, not even itself.
    starts = row.positions[:, None] - own_places
    is_seen = (positions <= row.positions[:, None, None]) & (positions >= starts[..., None])
    own_places = own_places.clamp(min=0).where((is_seen != hidden).all(-1), -1)

    found = comm.all_gather(own_places, cp).index_select(0, row.gathered)
    counted_on = torch.cat([torch.zeros_like(found[:1]), found[:-1] + 1])
    are_documents = ((found == 0) | (found == counted_on)).all()
    if not mask.is_cpu:
        torch._assert_async(are_documents, _ONLY_DOCUMENTS)
    elif not are_documents:
        raise UserError(_ONLY_DOCUMENTS)
    return found
