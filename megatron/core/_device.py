"""Which device this process computes on."""

import torch


def accelerator() -> torch.device:
    """The current GPU, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def for_new_weights(use_cpu_initialization: bool) -> torch.device:
    """A `with torch.device(...)` block wins; otherwise weights start on the GPU, as in Megatron."""
    default = torch.get_default_device()
    return default if default.type != "cpu" or use_cpu_initialization else accelerator()
