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
        return _gmm(rows, aligned(weights), row_counts(ends), trans_b=True)

    def input_grad(self, grad: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return _gmm(grad, aligned(weights), row_counts(ends))

    def weight_grad(self, total: Tensor, grad: Tensor, rows: Tensor, ends: Tensor) -> None:
        counts = row_counts(ends)
        products = _gmm(grad, rows, counts, trans_a=True)
        for product, count in zip(products, counts, strict=True):
            if not count:  # Some builds leave it unwritten.
                product.zero_()
        total += products


def _gmm(a: Tensor, b: Tensor, counts: list[int], **transposed: bool) -> Tensor:
    """Call `backend.gmm`, which is `ops.gmm` without its autograd node and its refusal of an idle rank."""
    sizes = torch.tensor(counts, dtype=torch.int64, device="cpu")
    return load("grouped_gemm.backend", "it", _INSTALL, a.device).gmm(a, b, sizes, **transposed)
