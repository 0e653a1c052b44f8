"""The experts' products from the `grouped_gemm` package, or from `nv-grouped-gemm`, which has its name."""

import torch
from torch import Tensor

from megatron.core._kernels._adapters import load, row_counts
from megatron.core._kernels._experts_cuda import aligned, unaligned_widths

_INSTALL = "pip install --no-build-isolation grouped_gemm"


class GroupedGemmGemms:
    def unsuitable(self, device: torch.device, dtype: torch.dtype, hidden: int, ffn: int) -> str | None:
        load("grouped_gemm.backend", "it", _INSTALL, device)
        return unaligned_widths(hidden, ffn) if dtype == torch.bfloat16 else f"it does not take {dtype}"

    def forward(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return _gmm(rows, aligned(weights), ends, trans_b=True)

    def input_grad(self, grad: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return _gmm(grad, aligned(weights), ends)

    def weight_grad(self, total: Tensor, grad: Tensor, rows: Tensor, ends: Tensor) -> None:
        idle = ends.diff(prepend=ends.new_zeros(1)) == 0
        # Some builds leave the result for an empty group unwritten.
        total += _gmm(grad, rows, ends, trans_a=True).masked_fill_(idle[:, None, None], 0)


def _gmm(a: Tensor, b: Tensor, ends: Tensor, **transposed: bool) -> Tensor:
    """`backend.gmm` is `ops.gmm` without its autograd node, and without its refusal of an idle rank."""
    counts = torch.tensor(row_counts(ends), dtype=torch.int64, device="cpu")
    return load("grouped_gemm.backend", "it", _INSTALL, a.device).gmm(a, b, counts, **transposed)
