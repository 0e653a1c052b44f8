"""The trial of the output layer with its loss."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.core._kernels._proof.case import Case, Results, Trial, Workload, normal, widened, with_gradients
from megatron.core._kernels.cross_entropy import linear_cross_entropy

_MOST_TOKENS = 1024
"""A token's loss depends on no other, and the reference keeps several fp32 copies of the logits."""


@dataclass(frozen=True, kw_only=True)
class LossCase(Case):
    operation: ClassVar[str] = "loss"
    flag: ClassVar[str] = "--loss-kernel"

    hidden: int
    rows: int
    """Of this rank's part of the vocabulary, with its padding."""

    def trials(self, device: torch.device, workload: Workload) -> Iterator[Trial]:
        tokens, valid = min(workload.tokens, _MOST_TOKENS), max(self.rows - 3, 1)
        hidden = normal((tokens, self.hidden), device, self.dtype, seed=0)
        weight = normal((self.rows, self.hidden), device, self.dtype, seed=1).mul_(self.hidden**-0.5)
        labels = (valid - 1 - 7919 * torch.arange(tokens, device=device)) % valid
        upstream = {"loss": normal([tokens], device, torch.float32, seed=2)}

        def run(kernel: str) -> Results:
            """Run the kernel. The weight's gradient is added to an fp32 `main_grad`, as in training."""
            table = weight.detach().requires_grad_()
            total = vars(table)["main_grad"] = torch.ones_like(widened(weight))
            loss = partial(linear_cross_entropy, weight=table, labels=labels, valid_rows=valid, kernel=kernel)
            return with_gradients(loss, {"input": hidden}, upstream) | {"gradient of weight": total - 1}

        def plain(x: Tensor, table: Tensor) -> Tensor:
            return F.cross_entropy(x @ table[:valid].T, labels, reduction="none")

        def expected() -> Results:
            return with_gradients(plain, {"input": widened(hidden), "weight": widened(weight)}, upstream)

        yield Trial("a padded vocabulary", run, expected, inputs=[hidden, weight])
