"""Small helpers for the functions given to `pretrain`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.core import parallel_state
from megatron.core import utils as core_utils
from megatron.core._parallel import comm
from megatron.core.datasets.utils import get_blend_from_list
from megatron.core.utils import get_batch_on_this_cp_rank, unwrap_model
from megatron.training._flags.args import Args

__all__ = [
    "average_losses_across_data_parallel_group",
    "get_batch_on_this_cp_rank",
    "get_batch_on_this_tp_rank",
    "get_blend_and_blend_per_split",
    "is_first_or_last_pipeline_stage",
    "is_last_rank",
    "print_rank_0",
    "print_rank_last",
    "unwrap_model",
]

_BATCH_KEYS = ("tokens", "labels", "loss_mask", "attention_mask", "position_ids")
_READ_KEYS = (*_BATCH_KEYS, "document_starts")


def is_last_rank() -> bool:
    return comm.rank(comm.world()) == comm.size(comm.world()) - 1


def print_rank_0(message: str) -> None:
    world = comm.world()
    rank = int(os.environ.get("RANK", 0)) if world is None else comm.rank(world)  # Scripts print early.
    if rank == 0:
        print(message, flush=True)


def print_rank_last(message: str) -> None:
    if is_last_rank():
        print(message, flush=True)


def average_losses_across_data_parallel_group(losses: Sequence[Tensor]) -> Tensor:
    group = parallel_state.default_groups().dp
    own = torch.stack([loss.detach().reshape(()) for loss in losses])
    return comm.all_reduce(own, group) / comm.size(group)


def get_batch_on_this_tp_rank(
    data_iterator: Iterator[dict[str, Tensor]] | None, mtp_on_this_rank: bool = False
) -> dict[str, Any]:
    """Give the next micro-batch of the first tensor-parallel rank, on the device. Only that rank needs data.

    The keys are Megatron's five, so a dataset's `document_starts` come as the `attention_mask`. Every stage
    gets all five, so `mtp_on_this_rank` adds nothing.
    """
    is_first = parallel_state.get_tensor_model_parallel_rank() == 0
    own = next(data_iterator) if data_iterator is not None and is_first else {}
    batch = core_utils.get_batch_on_this_tp_rank({key: own[key] for key in own if key in _READ_KEYS})
    return {key: batch.get(key) for key in _BATCH_KEYS}


def is_first_or_last_pipeline_stage(vp_stage: int | None) -> bool:
    """Say it of this rank's chunk `vp_stage`, or with None of any of its chunks."""
    ends = parallel_state.is_pipeline_first_stage, parallel_state.is_pipeline_last_stage
    return any(is_end(ignore_virtual=vp_stage is None, vp_stage=vp_stage) for is_end in ends)


def get_blend_and_blend_per_split(args: Args) -> tuple[Any, list[Any] | None]:
    """Read the data paths of the flags as `GPTDatasetConfig` takes them."""
    words = args.data_path
    if args.data_args_path:
        words = Path(args.data_args_path).read_text("utf-8-sig").split()
    paths = args.train_data_path, args.valid_data_path, args.test_data_path
    per_split = [get_blend_from_list(of_split) for of_split in paths]
    return get_blend_from_list(words), per_split if any(per_split) else None
