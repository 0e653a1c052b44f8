"""Cross-entropy of logits whose vocabulary is split over the tensor-parallel group."""

from torch import Tensor

from megatron.core._kernels.cross_entropy import cross_entropy
from megatron.core._parallel import comm
from megatron.core.tensor_parallel.layers import check_ids
from megatron.core.tensor_parallel.mappings import group_or_default

__all__ = ["vocab_parallel_cross_entropy"]


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor, target: Tensor, label_smoothing: float = 0.0, tp_group: comm.Group = None
) -> Tensor:
    """Compute the loss of each token, shaped like `target`, from logits [..., V / TP]."""
    group = group_or_default(tp_group)
    logits = vocab_parallel_logits.reshape(-1, vocab_parallel_logits.shape[-1])
    check_ids(target.clamp(min=0), logits.shape[1] * comm.size(group), "label", "vocabulary")
    first_row = comm.rank(group) * logits.shape[1]
    return cross_entropy(logits, target.flatten(), first_row, group, label_smoothing).view(target.shape)
