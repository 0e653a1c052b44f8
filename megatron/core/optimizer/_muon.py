"""Muon: momentum, orthogonalised matrix by matrix with a few rounds of a Newton-Schulz iteration."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from math import sqrt
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from megatron.core._base.sharding import Sharding
from megatron.core.optimizer._rule import Batch, MatrixRule, Settings

Coefficients = tuple[float, float, float]

COEFFICIENTS: dict[str, Sequence[Coefficients]] = {
    "simple": [(3.4445, -4.7750, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
}
SCALES: dict[str, Callable[[int, int], float]] = {
    "spectral": lambda rows, columns: sqrt(max(rows, columns)),
    "unit_rms_norm": lambda rows, columns: sqrt(rows / columns),
    "shape_scaling": lambda rows, columns: sqrt(max(1, rows / columns)),
}
_SMALLEST_NORM = 1e-7
"""So an expert that never had a token moves by 0."""


class Muon(MatrixRule):
    fallback = "adam"

    def state(self) -> dict[str, str]:
        return {"momentum_buffer": "fp32"}

    def settings(self) -> dict[str, Any]:
        return {"momentum": self.config.muon_momentum}

    def mup_settings(self, is_hidden: bool, width: float) -> dict[str, float]:
        return {}

    def cautions(self, uses_mup: bool) -> Iterator[str]:
        if self.config.muon_tp_mode == "blockwise":
            yield (
                "--muon-tp-mode blockwise is taken as duplicated: whole matrices are orthogonalised, "
                "so that the update does not depend on the layout."
            )
        if uses_mup and self.config.muon_scale_mode != "unit_rms_norm":
            yield (
                f"With --muon-scale-mode {self.config.muon_scale_mode}, --use-mup may not carry the learning "
                "rate over to another width; use unit_rms_norm."
            )

    def update(self, batch: Batch, settings: Settings) -> None:
        momenta, beta = batch.state["momentum_buffer"], settings["momentum"]
        torch._foreach_mul_(momenta, beta)
        torch._foreach_add_(momenta, batch.raw_gradients, alpha=(1 - beta) / batch.divisor)
        torch._foreach_mul_(batch.weights, 1 - settings["lr"] * settings["weight_decay"])

    def directions(self, batch: Batch, settings: Settings) -> Iterator[Tensor]:
        for gradient, momentum in zip(batch.raw_gradients, batch.state["momentum_buffer"], strict=True):
            if self.config.muon_nesterov:
                yield (gradient / batch.divisor).lerp_(momentum, settings["momentum"])
            else:
                yield momentum

    def transform(self, matrices: Tensor) -> Tensor:
        config = self.config
        _, rows, columns = matrices.shape
        rounds = islice(cycle(COEFFICIENTS[config.muon_coefficient_type]), config.muon_num_ns_steps)
        scale = SCALES[config.muon_scale_mode](rows, columns) * config.muon_extra_scale_factor
        return orthogonalise(matrices, list(rounds)).mul_(scale)

    def matrix_rows(self, sharding: Sharding) -> tuple[int, ...]:
        return super().matrix_rows(sharding) if self.config.muon_split_qkv else (sharding.shape[-2],)

    def matrix_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        if weight_dtype.itemsize == 2 and self.config.muon_fp32_matmul_prec != "high":
            return torch.bfloat16
        return super().matrix_dtype(weight_dtype)

    def flops(self, rows: int, columns: int) -> int:
        short, long = sorted((rows, columns))
        return self.config.muon_num_ns_steps * (4 * short**2 * long + 2 * short**3)


def orthogonalise(x: Tensor, rounds: Sequence[Coefficients]) -> Tensor:
    """Move the singular values of each of the matrices [n, rows, columns] towards 1. It overwrites `x`.

    A round turns a singular value v into p v + q v^3 + s v^5, through the Gram matrix of the shorter side.
    """
    # Row by row, as one long sum on a CPU loses digits.
    row_norms = vector_norm(x, dim=2, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    x /= vector_norm(row_norms, dim=1, keepdim=True).clamp(min=_SMALLEST_NORM)
    is_wide = x.shape[1] <= x.shape[2]
    for p, q, s in rounds:
        gram = x @ x.mT if is_wide else x.mT @ x
        powers = torch.baddbmm(gram, gram, gram, beta=q, alpha=s)
        x = torch.baddbmm(x, powers, x, beta=p) if is_wide else torch.baddbmm(x, x, powers, beta=p)
    return x
