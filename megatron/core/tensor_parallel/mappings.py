"""Differentiable moves between the ways a tensor-parallel group can hold an activation.

`group` defaults to the tensor-parallel group. "Tensor model parallel region" splits the last dimension and
"sequence parallel region" the first.
"""

from torch import Tensor

from megatron.core import parallel_state
from megatron.core._parallel import transfers
from megatron.core._parallel.comm import Group

__all__ = [
    "copy_to_tensor_model_parallel_region",
    "gather_from_sequence_parallel_region",
    "gather_from_tensor_model_parallel_region",
    "reduce_from_tensor_model_parallel_region",
    "reduce_scatter_to_sequence_parallel_region",
    "scatter_to_sequence_parallel_region",
    "scatter_to_tensor_model_parallel_region",
]


def copy_to_tensor_model_parallel_region(input_: Tensor, group: Group = None) -> Tensor:
    """Pass the input on unchanged, and sum its gradient over the group."""
    return transfers.share(input_, group_or_default(group))


def reduce_from_tensor_model_parallel_region(input_: Tensor, group: Group = None) -> Tensor:
    """Sum the input over the group, and pass its gradient on unchanged."""
    return transfers.total(input_, group_or_default(group))


def scatter_to_sequence_parallel_region(input_: Tensor, group: Group = None) -> Tensor:
    """Keep this rank's slice of dim 0. The gradient is gathered."""
    return transfers.split(input_, group_or_default(group))


def gather_from_sequence_parallel_region(
    input_: Tensor, tensor_parallel_output_grad: bool = True, group: Group = None
) -> Tensor:
    """Join the slices on dim 0. The gradient is a partial sum, or with the flag off alike on all ranks."""
    gather = transfers.all_gather if tensor_parallel_output_grad else transfers.join
    return gather(input_, group_or_default(group))


def reduce_scatter_to_sequence_parallel_region(input_: Tensor, group: Group = None) -> Tensor:
    """Sum over the group, and keep this rank's slice of dim 0. The gradient is gathered."""
    return transfers.reduce_scatter(input_, group_or_default(group))


def scatter_to_tensor_model_parallel_region(input_: Tensor, group: Group = None) -> Tensor:
    """Keep this rank's slice of the last dimension. The gradient is gathered."""
    return transfers.split(input_, group_or_default(group), dim=-1)


def gather_from_tensor_model_parallel_region(input_: Tensor, group: Group = None) -> Tensor:
    """Join the slices on the last dimension. The gradient is sliced."""
    return transfers.join(input_, group_or_default(group), dim=-1)


def group_or_default(group: Group) -> Group:
    return parallel_state.default_groups().tp if group is None else group
