"""The optimizer, which applies update rules to the gradients of `DistributedDataParallel` chunks."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer import MegatronOptimizer
from megatron.core.optimizer.optimizer_config import OptimizerConfig

__all__ = ["DistributedOptimizer", "MegatronOptimizer", "OptimizerConfig", "get_megatron_optimizer"]


def get_megatron_optimizer(
    config: OptimizerConfig,
    model_chunks: Sequence[Any],
    config_overrides: Mapping[Any, Any] | None = None,
    use_gloo_process_groups: bool = True,
) -> MegatronOptimizer:
    """Build one optimizer for all of this rank's chunks, dense and expert weights alike.

    Its state is split over data-parallel ranks if the chunks' gradients are. `use_gloo_process_groups`
    has no effect.
    """
    if config_overrides:
        raise UserError(
            "config_overrides is not supported; set decoupled_lr, or change the optimizer's param_groups."
        )
    wrapped = [chunk for chunk in model_chunks if isinstance(chunk, DistributedDataParallel)]
    if any(chunk.ddp_config.use_distributed_optimizer for chunk in wrapped):
        return DistributedOptimizer(config, model_chunks)
    optimizer = MegatronOptimizer(config, model_chunks)
    if config.use_distributed_optimizer:
        warnings.warn(
            "Optimizer state is not split: set use_distributed_optimizer in the DDP config too.",
            stacklevel=2,
        )
    return optimizer
