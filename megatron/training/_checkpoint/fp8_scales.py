"""The scales of FP8's delayed recipe. Each rank has its own, so they carry on only in the same layout."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from megatron.core import dist_checkpointing
from megatron.core._base.roles import OF_THE_SPLIT, Role
from megatron.core._kernels._adapters.fp8 import Fp8Experts, Fp8Linear, Product
from megatron.core._parallel import comm
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.training._checkpoint import saved_flags
from megatron.training._checkpoint.same_model import OPTIMIZER
from megatron.training._flags import validation
from megatron.training._flags.args import Args
from megatron.training._messages import log


def are_kept(args: Args) -> bool:
    return bool(args.fp8) and args.fp8_recipe == "delayed"


def _key(rank: int) -> str:
    return f"{OPTIMIZER}fp8_scales.{rank}"


def _products(model: Sequence[Any]) -> Iterator[Product]:
    for module in (module for chunk in model for module in chunk.modules()):
        for value in vars(module).values():
            if isinstance(value, Fp8Linear | Fp8Experts):
                yield from value.products


def of(model: Sequence[Any]) -> ShardedTensor:
    """Join this rank's scales, each product's behind their count."""
    parts = [torch.zeros(0)]
    for product in _products(model):
        scales = product.scales()
        parts += [torch.tensor([float(len(scales))]), scales]
    return ShardedTensor.from_rank_offsets(_key(comm.rank(comm.world())), torch.cat([*parts, torch.zeros(1)]))


def restore(args: Args, model: Sequence[Any], saved: Mapping[str, Any], folder: Path) -> None:
    """Load them on all ranks, or say that they start again."""
    stored, world = dist_checkpointing.load_tensors_metadata(folder), comm.world()
    has_these_ranks = _key(comm.size(world) - 1) in stored and _key(comm.size(world)) not in stored
    changes = saved_flags.differences(validation.values(args), saved, OF_THE_SPLIT | {Role.PRECISION})
    if changes or not has_these_ranks:
        log.info("FP8's scales start again at 1, as the checkpoint has none for this layout and recipe.")
        return
    key = _key(comm.rank(world))
    rest = torch.empty(stored[key].shape)
    dist_checkpointing.load({"scales": ShardedTensor.from_rank_offsets(key, rest)}, folder)
    for product in _products(model):
        count = int(rest[0])
        product.restore(rest[1 : 1 + count])
        rest = rest[1 + count :]
