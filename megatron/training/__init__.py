"""The trainer and its command line."""

import importlib
from typing import Any

from megatron.core._base import import_only

_MODULES = {
    "global_vars": ("get_args", "get_timers", "get_tokenizer"),
    "initialize": ("initialize_megatron",),
    "training": ("get_model", "pretrain"),
    "utils": ("is_last_rank", "print_rank_0", "print_rank_last"),
}
__all__ = [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> Any:
    """Import a name on its first use, so that the data tools start without torch."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return import_only.look_up(__name__, name)
