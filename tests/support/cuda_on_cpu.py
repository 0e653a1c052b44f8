"""Clients name CUDA outright. This sends those calls to the CPU, and changes nothing else.

To run a program so: `python -m support.cuda_on_cpu script.py ...`, or `... -m module ...`.
"""

import os
import runpy
import sys
from pathlib import Path

import torch
from torch.utils._device import _device_constructors


class _Current(str):
    """The CPU as a device, and number 0 in f"cuda:{...}"."""

    def __format__(self, spec):
        return "0"


def _on_the_cpu(function):
    def mapped(value):
        if isinstance(value, torch.device) and value.type == "cuda":
            return torch.device("cpu")
        return "gloo" if isinstance(value, str) and value == "nccl" else value

    def call(*args, **kwargs):
        return function(*map(mapped, args), **{name: mapped(value) for name, value in kwargs.items()})

    return call


def map_cuda_to_cpu():
    """It lasts as long as the process, so call it in a rank or a child, never in pytest's own."""
    torch.cuda.current_device = lambda: _Current("cpu")
    torch.cuda.device_count = lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    _device_constructors()  # `with torch.device(...)` must know the functions before they are wrapped.
    torch.tensor = _on_the_cpu(torch.tensor)
    torch.ones = _on_the_cpu(torch.ones)
    torch.Tensor.to = _on_the_cpu(torch.Tensor.to)
    torch.nn.Module.to = _on_the_cpu(torch.nn.Module.to)
    torch.distributed.init_process_group = _on_the_cpu(torch.distributed.init_process_group)
    torch.cuda.set_device = lambda device: None
    torch.nn.Module.cuda = lambda module, device=None: module
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor


if __name__ == "__main__":
    map_cuda_to_cpu()
    if sys.argv[1] == "-m":
        sys.argv = sys.argv[2:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = sys.argv[1:]
        sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
        runpy.run_path(sys.argv[0], run_name="__main__")
