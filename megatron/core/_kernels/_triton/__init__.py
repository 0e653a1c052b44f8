"""Our Triton kernels. Nothing imports this package until one of them is a candidate.

Widths are compile-time constants; the numbers of tokens and rows are not. Offsets that can pass 2^31 are
64-bit. No kernel uses atomics, so results repeat bit for bit.
"""

import torch

from megatron.core._base import hardware
from megatron.core._base.errors import require

INTERPRETED: bool = require("triton", needed_for="it", install="pip install triton").knobs.runtime.interpret


def unsuitable(device: torch.device, dtype: torch.dtype) -> str | None:
    """Say why the kernels cannot work on such tensors, or None if they can."""
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"it does not take {dtype}"
    if INTERPRETED and device.type == "cpu":
        return None
    if device.type != "cuda":
        return f"it runs on a GPU, not on {device.type} (or very slowly anywhere, with TRITON_INTERPRET=1)"
    if device.index not in (None, hardware.accelerator().index):
        return f"it runs on the current GPU, so call torch.cuda.set_device({device.index}) first"
    if hardware.capability(device) < (8, 0):
        return "it needs an Ampere GPU or a later one"
    return None
