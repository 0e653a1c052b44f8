"""The base class of model parts, and the wrapper that trains one in half precision."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from megatron.core import parallel_state
from megatron.core._base.errors import UserError
from megatron.core._base.sharded_module import ShardedModule, Wrapper
from megatron.core._base.sharding import Placed, placed_tensors
from megatron.core._parallel import comm
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.distributed._unit_buckets import own_run
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["Float16Module", "MegatronModule"]


class MegatronModule(ShardedModule):
    """Gives a module a config and the process groups it runs on: by default, those of `parallel_state`."""

    def __init__(
        self, config: TransformerConfig, pg_collection: ProcessGroupCollection | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.pg_collection = pg_collection or parallel_state.default_groups()

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[()] = (), metadata: Any = None
    ) -> dict[str, ShardedTensor]:
        """Return the state dict for `dist_checkpointing`. What is stored does not depend on the layout."""
        if sharded_offsets:
            raise UserError("sharded_offsets is not supported; give each module its own prefix instead.")
        groups = self.pg_collection
        return {prefix + placed.name: _as_sharded(placed, prefix, groups) for placed in placed_tensors(self)}

    def _require_groups(self, **fields: str) -> None:
        """Check that each named group has the size that a field of the config gives it.

        A size left at 1 follows the group, as Megatron's own examples expect. That of the pipeline cannot,
        since it decides which layers to build.
        """
        for group, field in fields.items():
            actual, wanted = comm.size(getattr(self.pg_collection, group)), getattr(self.config, field)
            if wanted == 1 < actual and group != "pp":
                sized: dict[str, Any] = {field: actual}
                if self.config.sequence_parallel:  # It needs the TP size, which may be left at 1 too.
                    sized["tensor_model_parallel_size"] = comm.size(self.pg_collection.tp)
                dataclasses.replace(self.config, **sized)  # Raises if the model cannot be split so.
            elif actual != wanted:
                raise UserError(
                    f"The config has {field}={wanted}, but the {group} process group has {actual} ranks. "
                    f"First give parallel_state.initialize_model_parallel the same {field}."
                )


def _as_sharded(placed: Placed, prefix: str, groups: ProcessGroupCollection) -> ShardedTensor:
    key, sharding = prefix + placed.key, placed.sharding
    if run := own_run(placed.tensor):
        replica = groups.replica(sharding, count_data_parallel=False)
        return ShardedTensor(key, run.values, sharding, replica, run.span)
    return ShardedTensor(key, placed.tensor.detach(), sharding, groups.replica(sharding))


class Float16Module(Wrapper, MegatronModule):
    """Casts `module` to the config's fp16 or bf16. The pipeline's inputs and outputs stay fp32."""

    def __init__(self, config: TransformerConfig, module: nn.Module) -> None:
        super().__init__(config, getattr(module, "pg_collection", None))
        if not (config.fp16 or config.bf16):
            raise UserError("Float16Module needs a config with fp16=True or bf16=True.")
        self._dtype = torch.float16 if config.fp16 else torch.bfloat16
        self.module = module.to(self._dtype)

    def forward(self, *inputs: Any, fp32_output: bool = True, **kwargs: Any) -> Any:
        if getattr(self.module, "pre_process", parallel_state.is_pipeline_first_stage()):
            inputs = _cast(inputs, torch.float32, self._dtype)
        output = self.module(*inputs, **kwargs)
        is_last = getattr(self.module, "post_process", parallel_state.is_pipeline_last_stage())
        return _cast(output, self._dtype, torch.float32) if fp32_output and is_last else output


def _cast(value: Any, source: torch.dtype, target: torch.dtype) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_cast(item, source, target) for item in value)
    return value.to(target) if isinstance(value, Tensor) and value.dtype == source else value
