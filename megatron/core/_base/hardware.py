"""Which device this process computes on."""

from pathlib import Path

import torch


def accelerator() -> torch.device:
    """Return the current GPU, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def for_new_weights(use_cpu_initialization: bool) -> torch.device:
    """Choose the device of new weights: that of a `with torch.device(...)`, or as in Megatron the GPU."""
    default = torch.get_default_device()
    return default if default.type != "cpu" or use_cpu_initialization else accelerator()


def with_index(device: torch.device) -> torch.device:
    """Return the device as a tensor that is made there reports it."""
    if device.type != "cuda":
        return torch.device(device.type)
    return accelerator() if device.index is None else device


def use(device: torch.device) -> None:
    """Make it the current GPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def upload(on_host: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy without waiting. From pageable memory, a long copy makes the host wait for the GPU's queue."""
    return (on_host.pin_memory() if device.type == "cuda" else on_host).to(device, non_blocking=True)


def capability(device: torch.device) -> tuple[int, int]:
    """Return a GPU's compute capability, such as (9, 0) for Hopper. Meta tensors stand for that card's."""
    return (9, 0) if device.type == "meta" else torch.cuda.get_device_capability(device)


def card(device: torch.device) -> str:
    """Return a GPU's model, with the version of its driver where Linux tells it."""
    driver = Path("/proc/driver/nvidia/version")
    version = driver.read_text().partition("\n")[0] if driver.exists() else ""
    return f"{torch.cuda.get_device_name(device)}, {capability(device)}, {version}"
