"""Each token's best experts."""

from torch import Tensor, float32, int64

from megatron.core._kernels import _cpp


def top_k(scores: Tensor, k: int) -> Tensor:
    """`scores.topk(k).indices` of a matrix. Torch decides ties, so that they fall as they do in Megatron."""
    if _cpp.takes(scores) and scores.dtype == float32 and 0 < k <= scores.shape[1]:
        best = scores.new_empty(len(scores), k, dtype=int64)
        if _cpp.run("top_k", _cpp.strided(_cpp.with_contiguous_rows(scores)), *scores.shape, k, best):
            return best
    return scores.detach().topk(k).indices
