"""The trials of the gated delta rule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.core._kernels._adapters import fla
from megatron.core._kernels._proof.case import Case, Results, Trial, Workload, normal, widened, with_gradients
from megatron.core._kernels.delta_rule import delta_rule, recurrent_delta_rule

_SHORT = Workload(length=131, batch=1)
"""The recurrence keeps every token's state, so it is the reference only here."""


@dataclass(frozen=True, kw_only=True)
class DeltaRuleCase(Case):
    operation: ClassVar[str] = "linear attention"
    flag: ClassVar[str] = "--linear-attention-kernel"

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    context_ranks: int
    """Each has its heads of the whole sequence."""

    def candidates(self, device: torch.device) -> Sequence[str]:
        return ("torch",) if device.type == "cpu" else ("fla", "torch")

    def unsuitable(self, kernel: str, device: torch.device) -> str | None:
        if kernel != "fla":
            return None
        if self.dtype.itemsize != 2:
            return f"it is for bf16 and fp16, not {self.dtype}"
        if self.key_size > fla.LARGEST_KEY:
            return f"it takes key heads of up to {fla.LARGEST_KEY} channels, not {self.key_size}"
        fla.library(device)
        return None

    def trials(self, device: torch.device, workload: Workload) -> Iterator[Trial]:
        whole = Workload(workload.length * self.context_ranks, workload.batch)
        yield self._trial("a short sequence", _SHORT, None, recurrent_delta_rule, device)
        yield self._trial("a micro-batch", whole, None, delta_rule, device)
        yield self._trial("documents", whole, _documents(whole, device), delta_rule, device)

    def _trial(
        self,
        name: str,
        tokens: Workload,
        places: Tensor | None,
        reference: Callable[..., Tensor],
        device: torch.device,
    ) -> Trial:
        """Make a trial whose heads range from remembering a hundred tokens to remembering one."""
        keys = *tokens, self.key_heads, self.key_size
        values = *tokens, self.value_heads, self.value_size
        rates = torch.logspace(-2, 0, self.value_heads, device=device)
        inputs = {
            "query": normal(keys, device, self.dtype, seed=0),
            "key": normal(keys, device, self.dtype, seed=1),
            "value": normal(values, device, self.dtype, seed=2),
            "decay": -rates * F.softplus(widened(normal(values[:-1], device, self.dtype, seed=3))),
            "write strength": normal(values[:-1], device, self.dtype, seed=4),
        }
        upstream = {"output": normal(values, device, self.dtype, seed=5)}

        def run(kernel: str) -> Results:
            return with_gradients(partial(delta_rule, places=places, kernel=kernel), inputs, upstream)

        def expected() -> Results:
            wide = {role: widened(x) for role, x in inputs.items()}
            return with_gradients(partial(reference, places=places), wide, upstream)

        return Trial(name, run, expected, inputs=list(inputs.values()))


def _documents(tokens: Workload, device: torch.device) -> Tensor:
    """Give the places in documents of 1, 3, 5 and more tokens. Each row has them at other positions."""
    positions = torch.arange(tokens.length, device=device)[:, None]
    shifted = positions + 1000 * torch.arange(tokens.batch, device=device)
    return positions.minimum(shifted - shifted.double().sqrt().long().square())
