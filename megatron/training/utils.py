"""Small helpers for the functions given to `pretrain`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.core import parallel_state
from megatron.core._base import hardware
from megatron.core._parallel import comm
from megatron.core._parallel.document_mask import DocumentMask
from megatron.core.utils import get_batch_on_this_cp_rank, unwrap_model

__all__ = [
    "average_losses_across_data_parallel_group",
    "get_batch_on_this_cp_rank",
    "get_batch_on_this_tp_rank",
    "is_last_rank",
    "print_rank_0",
    "print_rank_last",
    "unwrap_model",
]

_BATCH_KEYS = ("tokens", "labels", "loss_mask", "attention_mask", "position_ids")


def is_last_rank() -> bool:
    return comm.rank(comm.world()) == comm.size(comm.world()) - 1


def print_rank_0(message: str) -> None:
    if comm.rank(comm.world()) == 0:
        print(message, flush=True)


def print_rank_last(message: str) -> None:
    if is_last_rank():
        print(message, flush=True)


def average_losses_across_data_parallel_group(losses: Sequence[Tensor]) -> Tensor:
    group = parallel_state.default_groups().dp
    own = torch.stack([loss.detach().reshape(()) for loss in losses])
    return comm.all_reduce(own, group) / comm.size(group)


def get_batch_on_this_tp_rank(data_iterator: Iterator[dict[str, Tensor]] | None) -> dict[str, Any]:
    """The next micro-batch of the first tensor-parallel rank, on the device. Only that rank needs data.

    The keys are Megatron's five, so a dataset's `document_starts` come as the `attention_mask`.
    """
    group = parallel_state.default_groups().tp
    own = next(data_iterator) if data_iterator is not None and comm.rank(group) == 0 else {}
    given, device = comm.all_gather_objects(own, group)[0], hardware.accelerator()
    batch = {key: given[key].to(device) if key in given else None for key in _BATCH_KEYS}
    if batch["attention_mask"] is None and "document_starts" in given:
        batch["attention_mask"] = DocumentMask(given["document_starts"], None, device)
    return batch
