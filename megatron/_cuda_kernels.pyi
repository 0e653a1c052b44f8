"""The module built from csrc/cuda: the three products of y = x W', with one W [out, in] for each expert.

Tensors are passed as the addresses of contiguous bf16 data, aligned to 16 bytes. `ends` is int32, on the
device: one past each expert's last row. Each call selects `device`, queues its work on `stream` and returns.
The workspace is `WORKSPACE_BYTES` long and aligned to 128. Bad arguments raise ValueError, and errors of CUDA
RuntimeError.
"""

from typing import Protocol

MAX_EXPERTS: int
WORKSPACE_BYTES: int

class _Product(Protocol):
    def __call__(
        self,
        a: int,
        b: int,
        d: int,
        ends: int,
        experts: int,
        rows: int,
        outputs: int,
        inputs: int,
        device: int,
        stream: int,
        workspace: int,
        /,
    ) -> None: ...

forward: _Product
"""d = y, from a = x and b = W."""
input_grad: _Product
"""d = dx, from a = dy and b = W."""
weight_grad: _Product
"""d += dW, which is fp32, from a = dy and b = x."""
