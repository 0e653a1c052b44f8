"""Small helpers for the functions given to `pretrain`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.core import _comm, _device, parallel_state
from megatron.core._document_mask import DocumentMask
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
    return _comm.rank(_comm.world()) == _comm.size(_comm.world()) - 1


def print_rank_0(message: str) -> None:
    if _comm.rank(_comm.world()) == 0:
        print(message, flush=True)


def print_rank_last(message: str) -> None:
    if is_last_rank():
        print(message, flush=True)


def average_losses_across_data_parallel_group(losses: Sequence[Tensor]) -> Tensor:
    group = parallel_state._default_groups().dp
    own = torch.stack([loss.detach().reshape(()) for loss in losses])
    return _comm.all_reduce(own, group) / _comm.size(group)


def get_batch_on_this_tp_rank(data_iterator: Iterator[dict[str, Tensor]] | None) -> dict[str, Any]:
    """The next micro-batch of the first tensor-parallel rank, on the device. Only that rank needs data.

    The keys are Megatron's five, so a dataset's `document_starts` come as the `attention_mask`.
    """
    group = parallel_state._default_groups().tp
    own = next(data_iterator) if data_iterator is not None and _comm.rank(group) == 0 else {}
    given, device = _comm.all_gather_objects(own, group)[0], _device.accelerator()
    batch = {key: given[key].to(device) if key in given else None for key in _BATCH_KEYS}
    if batch["attention_mask"] is None and "document_starts" in given:
        batch["attention_mask"] = DocumentMask(given["document_starts"], None, device)
    return batch
