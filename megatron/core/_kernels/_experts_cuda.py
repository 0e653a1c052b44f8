"""The grouped GEMMs in csrc/cuda. They take bare addresses, so this file owns every allocation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron.core._base import hardware
from megatron.core._base.errors import UserError, require

_ALIGNMENT = 16  # Bytes; TMA asks it of addresses and row strides.


def aligned(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy if it is a slice of a flat buffer that starts at an odd place."""
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def unaligned_widths(hidden: int, ffn: int) -> str | None:
    """Say why rows of 16-bit values would not be aligned, or None if they are."""
    if hidden % 8 or ffn % 8 or not (hidden and ffn):
        return f"the hidden size ({hidden}) and the experts' ffn size ({ffn}) must be multiples of 8"
    return None


def _native() -> Any:
    install = "MEGATRON_BUILD_CUDA=1 pip install .  # in your clone"
    return require("megatron._cuda_kernels", needed_for="it", install=install)


class CudaGemms:
    """Runs CUTLASS on Hopper. Offsets stay on the device, and weight gradients are summed in fp32."""

    def unsuitable(self, device: torch.device, dtype: torch.dtype, hidden: int, ffn: int) -> str | None:
        if reason := _not_hopper(device):
            return reason
        _native()
        return unaligned_widths(hidden, ffn) if dtype == torch.bfloat16 else f"it does not take {dtype}"

    def forward(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        output = rows.new_empty(len(rows), weights.shape[1])
        _run(_native().forward, rows, weights, output, ends, weights.shape)
        return output

    def input_grad(self, grad: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        output = grad.new_empty(len(grad), weights.shape[2])
        _run(_native().input_grad, grad, weights, output, ends, weights.shape)
        return output

    def weight_grad(self, total: Tensor, grad: Tensor, rows: Tensor, ends: Tensor) -> None:
        sums = aligned(total.float().contiguous())
        _run(_native().weight_grad, grad, rows, sums, ends, total.shape)
        if sums is not total:
            total.copy_(sums)


def _not_hopper(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"it runs on Hopper GPUs, not on {device.type}"
    major, minor = hardware.capability(device)
    if (major, minor) != (9, 0):
        return f"it runs on Hopper GPUs, not on sm_{major}{minor}"
    return None


def _run(
    kernel: Callable[..., None], a: Tensor, b: Tensor, d: Tensor, ends: Tensor, shape: torch.Size
) -> None:
    experts, outputs, inputs = shape
    if experts > _native().MAX_EXPERTS:
        raise UserError(
            f"The CUDA kernels take up to {_native().MAX_EXPERTS} experts on a rank, not {experts}. Raise "
            "--expert-model-parallel-size, or use --moe-kernel torch."
        )
    # Temporaries may die once the kernel is queued: torch reuses memory only in the order of its stream.
    workspace = a.new_empty(_native().WORKSPACE_BYTES, dtype=torch.uint8)
    a, b = aligned(a), aligned(b)
    with torch.cuda.device(a.device):  # The module selects the device; this restores the caller's.
        kernel(
            a.data_ptr(),
            b.data_ptr(),
            d.data_ptr(),
            ends.data_ptr(),
            experts,
            len(a),
            outputs,
            inputs,
            a.get_device(),
            torch.cuda.current_stream().cuda_stream,
            workspace.data_ptr(),
        )
