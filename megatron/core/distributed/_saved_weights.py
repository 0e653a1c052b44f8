"""Keeps autograd from holding a gathered weight between a layer's forward and backward passes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core.distributed._unit_buckets import WeightBucket


def saved_by_place(buckets: Sequence[WeightBucket]) -> AbstractContextManager[Any]:
    """Inside, any view of the buckets that is saved for backward is saved as its place in them.

    Hooks do not nest, so those that are already active, such as a recomputation's, are left to do their work.
    """
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    if has_hooks or not buckets or not torch.is_grad_enabled():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(partial(_pack, buckets), lambda unpack: unpack())


def _pack(buckets: Sequence[WeightBucket], tensor: Tensor) -> Callable[[], Tensor]:
    for bucket in buckets:
        if bucket.gathered is not None and _is_view_of(tensor, bucket.gathered):
            return partial(_view, bucket, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
    return partial(_unchanged, tensor.detach(), tensor._version)


def _is_view_of(tensor: Tensor, flat: Tensor) -> bool:
    is_alike = tensor.layout == flat.layout and tensor.dtype == flat.dtype
    return is_alike and tensor.untyped_storage() is flat.untyped_storage()


def _view(bucket: WeightBucket, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    if not bucket.is_open or bucket.gathered is None:
        raise UserError(
            f"A backward pass reached the layer of {bucket.members[0].key} other than through its output, so "
            "its sharded weights are not there. Give --data-parallel-sharding-strategy optim."
        )
    return bucket.gathered.as_strided(shape, strides, offset)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Under hooks, autograd leaves this check out."""
    if tensor._version != version:
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} that backward needs was modified by an inplace "
            "operation; change a copy instead."
        )
    return tensor
