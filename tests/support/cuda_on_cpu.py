"""Clients name CUDA outright. This sends those calls to the CPU, and changes nothing else.

To run a program so: `python -m support.cuda_on_cpu script.py ...`, or `... -m module ...`.
"""

import runpy
import sys
from pathlib import Path

import torch


def map_cuda_to_cpu():
    """It lasts as long as the process, so call it in a rank or a child, never in pytest's own."""
    torch.cuda.current_device = lambda: "cpu"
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
