"""Linear and embedding layers whose weight is split over a tensor-parallel group."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._base.sharded_module import ShardedModule
from megatron.core._base.sharding import Sharding, Split
from megatron.core._initialization import add_parameter
from megatron.core._kernels.embedding import embedding
from megatron.core._kernels.linear import choose_linear
from megatron.core._parallel import comm, transfers
from megatron.core._parallel.comm import Group
from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.tensor_parallel.mappings import group_or_default

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "set_defaults_if_not_set_tensor_model_parallel_attributes",
]


def set_defaults_if_not_set_tensor_model_parallel_attributes(tensor: Tensor) -> None:
    """Mark a parameter of your own as whole on every rank. Ours have these attributes already."""
    whole = {"tensor_model_parallel": False, "partition_dim": -1, "partition_stride": 1}
    for name, value in whole.items():
        vars(tensor).setdefault(name, value)


def _resolve_group(group: Group, config: ModelParallelConfig) -> Group:
    group = group_or_default(group)
    if comm.size(group) == 1 and config.sequence_parallel:
        raise UserError(
            "sequence_parallel needs a tensor-parallel group; call initialize_model_parallel first."
        )
    return group


def _refuse_expert(is_expert: bool) -> None:
    if is_expert:
        raise UserError("is_expert=True is not supported: experts are stacked in one module. Use MoELayer.")


def check_ids(ids: Tensor, limit: int, kind: str, table: str) -> None:
    """Refuse an id that no rank holds, which would train on zeros. A GPU does not wait to name the id."""
    outside = (ids < 0) | (ids >= limit)
    if not ids.is_cpu:
        torch._assert_async(~outside.any(), f"A {kind} is outside the {table} of {limit}.")
    elif outside.any():
        raise UserError(
            f"The {kind} {int(ids[outside][0])} is outside the {table} of {limit}; "
            "check that the data was made for this model."
        )


def split_over(
    group: Group, shape: tuple[int, ...], dim: int, segments: int | tuple[int, ...] = 1
) -> Sharding:
    """Split each segment of a dimension over a tensor-parallel group."""
    split = Split("tp", dim, index=comm.rank(group), parts=comm.size(group), segments=segments)
    lengths = split.lengths(shape[dim])
    if sum(lengths) != shape[dim]:
        raise UserError(
            f"A width of {shape[dim]} does not consist of segments of {lengths}; change the stride."
        )
    for length in lengths:
        if length % split.parts:
            raise UserError(
                f"A width of {length} cannot be split over {split.parts} tensor-parallel ranks; use a "
                "multiple of that."
            )
    return Sharding(shape, (split,))


def vocabulary_sharding(rows: int, unpadded_rows: int | None, width: int, group: Group) -> Sharding:
    """Split a [rows, width] table over the group. Its rows from `unpadded_rows` on are padding."""
    real = rows if unpadded_rows is None else unpadded_rows
    if not 0 < real <= rows:
        raise UserError(f"The vocabulary has {real} tokens, so its padded size cannot be {rows}; raise that.")
    padded = split_over(group, (rows, width), 0)
    return dataclasses.replace(padded, shape=(real, width), padding_rows=rows - real, is_vocabulary=True)


class ColumnParallelLinear(ShardedModule):
    """Applies a linear layer whose outputs are split over the TP ranks. The weight is [out / TP, in].

    Under sequence parallelism the input is this rank's slice of the sequence, and the output covers all of
    it. With `stride` 2, each rank holds its slice of both halves of the output. A tuple gives the
    lengths of unequal segments.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: ModelParallelConfig,
        init_method: Callable[[Tensor], Any],
        bias: bool = True,
        gather_output: bool = False,
        stride: int | tuple[int, ...] = 1,
        skip_bias_add: bool = False,
        skip_weight_param_allocation: bool = False,
        is_expert: bool = False,
        tp_comm_buffer_name: str | None = None,
        tp_group: Group = None,
    ) -> None:
        super().__init__()
        _refuse_expert(is_expert)
        self.config = config
        self.input_size = input_size
        self.output_size = output_size
        self.gather_output = gather_output
        self.skip_bias_add = skip_bias_add
        self.sequence_parallel = config.sequence_parallel
        self.tp_group = _resolve_group(tp_group, config)
        sharding = split_over(self.tp_group, (output_size, input_size), 0, stride)
        self.output_size_per_partition = sharding.local_shape[0]
        self._linear = choose_linear(config, sharding.local_shape)
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None
        if not skip_weight_param_allocation:
            self.weight = add_parameter(self, "weight", sharding, init_method, config, "column_linear")
        if bias:
            bias_sharding = split_over(self.tp_group, (output_size,), 0, stride)
            self.bias = add_parameter(self, "bias", bias_sharding, 0.0, config)

    def forward(
        self, input_: Tensor, weight: Tensor | None = None, runtime_gather_output: bool | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the bias if adding it was left to the caller."""
        weight = self.weight if weight is None else weight
        if weight is None:
            raise UserError("This layer was built with skip_weight_param_allocation; pass `weight`.")
        added_bias = None if self.skip_bias_add else self.bias
        output = self._linear(input_, weight, added_bias, self.tp_group, self.sequence_parallel)
        gathers = self.gather_output if runtime_gather_output is None else runtime_gather_output
        if gathers:
            output = transfers.join(output, self.tp_group, dim=-1)
        return output, self.bias if self.skip_bias_add else None


class RowParallelLinear(ShardedModule):
    """Applies a linear layer whose inputs are split over the TP ranks, and sums their results.

    The weight is [out, in / TP].

    Under sequence parallelism the output is this rank's slice of the sequence.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: ModelParallelConfig,
        init_method: Callable[[Tensor], Any],
        bias: bool,
        input_is_parallel: bool,
        skip_bias_add: bool,
        is_expert: bool = False,
        tp_comm_buffer_name: str | None = None,
        tp_group: Group = None,
    ) -> None:
        super().__init__()
        _refuse_expert(is_expert)
        self.config = config
        self.input_size = input_size
        self.output_size = output_size
        self.input_is_parallel = input_is_parallel
        self.skip_bias_add = skip_bias_add
        self.sequence_parallel = config.sequence_parallel
        self.tp_group = _resolve_group(tp_group, config)
        sharding = split_over(self.tp_group, (output_size, input_size), 1)
        self.input_size_per_partition = sharding.local_shape[1]
        self._linear = choose_linear(config, sharding.local_shape)
        self.weight = add_parameter(self, "weight", sharding, init_method, config, "row_linear")
        # Under sequence parallelism, each rank's bias sees only its own tokens.
        replicated = Sharding((output_size,), partial_over=("tp",) if config.sequence_parallel else ())
        self.bias = add_parameter(self, "bias", replicated, 0.0, config) if bias else None

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the bias if adding it was left to the caller."""
        if not self.input_is_parallel:
            input_ = transfers.split(input_, self.tp_group, dim=-1)
        reduce = transfers.reduce_scatter if self.sequence_parallel else transfers.total
        output = reduce(self._linear(input_, self.weight, None), self.tp_group)
        if self.skip_bias_add or self.bias is None:
            return output, self.bias
        return output + self.bias, None


class VocabParallelEmbedding(ShardedModule):
    """Looks up embeddings in a table whose rows are split over the TP ranks. The weight is [V / TP, h].

    Rows from `unpadded_num_embeddings` on are padding: they start at zero and are not stored in checkpoints.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        init_method: Callable[[Tensor], Any],
        reduce_scatter_embeddings: bool = False,
        config: ModelParallelConfig,
        tp_group: Group = None,
        unpadded_num_embeddings: int | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.reduce_scatter_embeddings = reduce_scatter_embeddings
        self.tp_group = _resolve_group(tp_group, config)
        sharding = vocabulary_sharding(num_embeddings, unpadded_num_embeddings, embedding_dim, self.tp_group)
        self.weight = add_parameter(self, "weight", sharding, init_method, config, "word_embeddings")
        self._real_rows = sharding.shape[0]
        self.vocab_start_index = comm.rank(self.tp_group) * len(self.weight)
        self.vocab_end_index = self.vocab_start_index + len(self.weight)

    def forward(self, input_: Tensor) -> Tensor:
        """Embed ids [b, s] as [b, s, h], or with `reduce_scatter_embeddings` as [s / TP, b, h]."""
        check_ids(input_, self._real_rows, "token id", "vocabulary")
        if comm.size(self.tp_group) == 1:
            vectors = embedding(input_, self.weight)
        else:
            elsewhere = (input_ < self.vocab_start_index) | (input_ >= self.vocab_end_index)
            rows = torch.where(elsewhere, 0, input_ - self.vocab_start_index)
            vectors = embedding(rows, self.weight).masked_fill(elsewhere[..., None], 0)
        if self.reduce_scatter_embeddings:
            return transfers.reduce_scatter(vectors.transpose(0, 1).contiguous(), self.tp_group)
        return transfers.total(vectors, self.tp_group)
