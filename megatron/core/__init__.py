"""The library: models, parallelism, optimizers, datasets and checkpoints."""

import importlib
from typing import Any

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
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _CLASSES:
        return getattr(importlib.import_module(f"{__name__}.{_CLASSES[name]}"), name)
    return importlib.import_module(f"{__name__}.{'parallel_state' if name == 'mpu' else name}")
