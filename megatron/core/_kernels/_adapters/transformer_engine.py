"""The experts' products from Transformer Engine, in 16 bits. `fp8.py` uses its layers."""

from types import ModuleType

import torch
from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._kernels._adapters import load, row_counts
from megatron.core._kernels._experts_cuda import aligned, unaligned_widths

_INSTALL = "pip install --no-build-isolation 'transformer_engine[pytorch]>=2.11'"


def load_engine(part: str, needed_for: str, device: torch.device) -> ModuleType:
    version = load("transformer_engine", needed_for, _INSTALL, device).__version__
    if tuple(map(int, version.split(".")[:2])) < (2, 11):
        raise UserError(f"{needed_for} cannot use Transformer Engine {version}. Upgrade it with: {_INSTALL}")
    return load(f"transformer_engine.{part}", needed_for, _INSTALL, device)


class TransformerEngineGemms:
    """Makes the calls that its `GroupedLinear` makes. Experts without rows are left out of them."""

    def unsuitable(self, device: torch.device, dtype: torch.dtype, hidden: int, ffn: int) -> str | None:
        load_engine("pytorch.cpp_extensions", "it", device)
        return unaligned_widths(hidden, ffn) if dtype.itemsize == 2 else f"it does not take {dtype}"

    def forward(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return _by_rows(rows, weights, ends, weights.shape[1], layout="TN")

    def input_grad(self, grad: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return _by_rows(grad, weights, ends, weights.shape[2], layout="NN", grad=True)

    def weight_grad(self, total: Tensor, grad: Tensor, rows: Tensor, ends: Tensor) -> None:
        counts, sums = row_counts(ends), aligned(total)
        outputs = [matrix for matrix, count in zip(sums, counts, strict=True) if count]
        _multiply(
            _groups(rows, counts), _groups(grad, counts), outputs, layout="NT", grad=True, accumulate=True
        )
        if sums is not total:
            total.copy_(sums)


def _groups(rows: Tensor, counts: list[int]) -> list[Tensor]:
    return [group for group in rows[: sum(counts)].split(counts) if len(group)]


def _by_rows(rows: Tensor, weights: Tensor, ends: Tensor, width: int, **how: str | bool) -> Tensor:
    counts, output = row_counts(ends), rows.new_empty(len(rows), width)
    matrices = [matrix for matrix, count in zip(aligned(weights), counts, strict=True) if count]
    _multiply(matrices, _groups(rows, counts), [output[: sum(counts)]], single_output=True, **how)
    return output


def _multiply(a: list[Tensor], b: list[Tensor], outputs: list[Tensor], **how: str | bool) -> None:
    if b:
        gemm = load_engine("pytorch.cpp_extensions", "it", b[0].device).general_grouped_gemm
        gemm(a, b, outputs, [None] * len(b), b[0].dtype, m_splits=[len(group) for group in b], **how)
