"""Everything between a step's last backward pass and the optimizer."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.core._base.sharding import Placed
from megatron.core._parallel import comm
from megatron.core._step.timing import timed
from megatron.core.distributed.distributed_data_parallel_config import Sharded, asked_for
from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.process_groups_config import ProcessGroupCollection

__all__ = ["finalize_model_grads"]

_PARTIAL_SUMS = {
    "tp": "layernorm-grads-all-reduce",
    "expt_tp": "layernorm-grads-all-reduce",
    "embd": "embedding-grads-all-reduce",
}


def finalize_model_grads(
    model: Sequence[Any],
    num_tokens: Tensor | None = None,
    pg_collection: ProcessGroupCollection | None = None,
) -> None:
    """Complete the gradients of `DistributedDataParallel` chunks, and let the routers end their step.

    With `num_tokens`, this rank's count of them, gradients are divided by the count of all ranks. If the
    optimizer then skips the step, it takes the change to the expert biases back.
    """
    groups = pg_collection or model[0].pg_collection
    config = model[0].config
    with timed(config.timers, "all-grads-sync", 1):
        for chunk in model:
            chunk.start_grad_sync()
        for chunk in model:
            chunk.finish_grad_sync()

    gradients = [pair for chunk in model for pair in _gradients(chunk)]
    for axis, timer in _PARTIAL_SUMS.items():
        with timed(config.timers, timer, 1):
            partial = [gradient for member, gradient in gradients if _is_partial(member, axis, config)]
            _sum(partial, getattr(groups, axis))

    for chunk in model:
        routers = [module for module in chunk.modules() if hasattr(module, "end_step")]
        buffers = [buffer for router in routers for buffer in router.buffers(recurse=False)]
        if not (chunk.undo and chunk.has_megatron_optimizer):  # Else this step has been finalized before.
            chunk.undo = [(buffer, buffer.clone()) for buffer in buffers]
        for router in routers:
            router.end_step()
        chunk.show_grads()

    if num_tokens is not None:
        total = _all_tokens(num_tokens, groups)
        for chunk in model:
            chunk.scale_gradients(1 / total.clamp(min=1).double())


def _gradients(chunk: Any) -> Iterator[tuple[Placed, Tensor]]:
    """Of sharded gradients, yield the owned runs. The ranks that sum them own the same elements."""
    for bucket in chunk.buckets:
        if asked_for(chunk.ddp_config) >= Sharded.GRADIENTS:
            runs = zip(bucket.members, bucket.owned_gradients(), strict=True)
            yield from ((member, run) for member, run in runs if len(run))
        else:
            yield from ((member, member.tensor.main_grad) for member in bucket.members)


def _all_tokens(own: Tensor, groups: ProcessGroupCollection) -> Tensor:
    """Count the tokens of all ranks. Of a pipeline's stages, only the last has counted them."""
    total = own.clone()
    for group, op in ((groups.pp, "max"), (groups.dp_cp, "sum")):
        if comm.size(group) > 1:  # A caller may have counted on the host.
            total = comm.all_reduce(total.to(comm.device(group)), group, op)
    return total


def _is_partial(member: Placed, axis: str, config: ModelParallelConfig) -> bool:
    """Say whether the gradient is only a partial sum over `axis`.

    A user's own parameter says so as in Megatron, by its `sequence_parallel` attribute.
    """
    is_marked = axis == "tp" and getattr(member.tensor, "sequence_parallel", False)
    return axis in member.sharding.partial_over or (is_marked and config.sequence_parallel)


def _sum(grads: list[Tensor], group: comm.Group) -> None:
    """All-reduce `grads` in one collective."""
    if len(grads) == 1:
        comm.all_reduce(grads[0], group)
    elif grads and comm.size(group) > 1:
        flat = comm.all_reduce(torch.cat([grad.flatten() for grad in grads]), group)
        for grad, total in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(total.view(grad.shape))
