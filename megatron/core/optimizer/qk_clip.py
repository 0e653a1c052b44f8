"""QK-clip for loops with one of torch's optimizers. Ours clips in its own step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from megatron.core import parallel_state
from megatron.core._base.errors import UserError
from megatron.core._parallel import comm

__all__ = ["clip_qk"]


@torch.no_grad()
def clip_qk(model: nn.Module | Sequence[nn.Module], log_max_only: bool = False) -> float:
    """After the optimizer's step, clip the heads that passed the threshold. All ranks call it.

    Return the step's largest logit in this rank's layers. That is all it does for chunks that
    `get_megatron_optimizer` was given, so nothing is clipped twice.
    """
    chunks = [model] if isinstance(model, nn.Module) else list(model)
    unclipped = [chunk for chunk in chunks if not getattr(chunk, "has_megatron_optimizer", False)]
    for logits in modules_with("close_logits", unclipped):
        _require_groups(logits)
        logits.end_step()
        logits.close_logits()
    if not log_max_only:
        for attention in modules_with("row_factors", unclipped):
            for weight, factors in attention.row_factors():
                weight.mul_(factors[:, None])
    largest = [logits.of_last_step for logits in modules_with("close_logits", chunks)]
    return torch.cat(largest).max().item() if largest else 0.0


def modules_with(method: str, chunks: Sequence[nn.Module]) -> list[Any]:
    return [module for chunk in chunks for module in chunk.modules() if hasattr(module, method)]


def _require_groups(logits: Any) -> None:
    """Replicas that each clipped by their own logits would drift apart."""
    is_alone = logits.pg_collection.dp_cp is None and not parallel_state.is_initialized()
    if is_alone and comm.size(comm.world()) > 1:
        raise UserError(
            "clip_qk needs the largest logits of all ranks; call initialize_model_parallel before building "
            "the model."
        )
