"""The library: models, parallelism, optimizers, datasets and checkpoints."""

import importlib
from typing import Any

from megatron.core._base import import_only

import_only.install()

__version__ = "0.19.0"
"""The release of Megatron-Core whose interface this is. Clients choose their calls by it."""

__all__ = [
    "DistributedDataParallel",
    "ModelParallelConfig",
    "Timers",
    "dist_checkpointing",
    "mpu",
    "parallel_state",
    "tensor_parallel",
    "utils",
]

_CLASSES = {
    "DistributedDataParallel": "distributed",
    "ModelParallelConfig": "model_parallel_config",
    "Timers": "timers",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the data tools start without torch."""
    if name not in __all__:
        return import_only.look_up(__name__, name)
    if name in _CLASSES:
        return getattr(importlib.import_module(f"{__name__}.{_CLASSES[name]}"), name)
    return importlib.import_module(f"{__name__}.{'parallel_state' if name == 'mpu' else name}")
