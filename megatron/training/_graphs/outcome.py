"""What a step's passes leave behind, in a form small enough to keep while they run again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron.core._kernels._proof.comparison import disagreement
from megatron.core.transformer._qk_clip import largest_logits_in
from megatron.training._graphs.passes import Results
from megatron.training._monitor import totals

_SAMPLED_ELEMENTS = 4096
"""About how many of each gradient are compared, beside its norm. A copy of all would not fit."""
_FORWARD_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Outcome:
    values: dict[str, Tensor]
    """Of the forward passes, which repeat. Attention's backward may add in any order."""
    gradients: dict[str, Tensor]

    @classmethod
    def of(cls, results: Results, model: Sequence[Any], counts: Sequence[Tensor]) -> "Outcome":
        reported = totals.of_losses(results.reports) | totals.of_metrics(results.metrics)
        values = {f"{name} of layer {n}" if n else name: total for (name, n), total in reported.items()}
        values["count of the experts' tokens"] = torch.cat([each.flatten() for each in counts]).double()
        if watched := largest_logits_in(model):
            values["largest attention logits"] = torch.cat([logits.so_far for logits in watched])
        if results.tokens is not None:
            values["count of tokens"] = results.tokens.double()
        gradients = {}
        for chunk_number, chunk in enumerate(model):
            for name, parameter in chunk.named_parameters(f"chunk{chunk_number}"):
                gradient = parameter.main_grad.flatten()
                odd_stride = len(gradient) // _SAMPLED_ELEMENTS | 1
                wide = torch.promote_types(gradient.dtype, torch.float32)
                gradients[f"gradient of {name}"] = gradient[::odd_stride].to(torch.float64, copy=True)
                gradients[f"gradient's norm for {name}"] = gradient.norm(dtype=wide).double().view(1)
        return cls(values, gradients)

    def is_finite(self) -> bool:
        everything = [*self.values.values(), *self.gradients.values()]
        return bool(torch.cat([each.flatten() for each in everything]).isfinite().all())

    def difference_from(self, eager: "Outcome", dtype: torch.dtype) -> str | None:
        for name, expected in eager.values.items():
            if not torch.allclose(self.values[name], expected, rtol=_FORWARD_TOLERANCE, atol=0):
                return f"a replay differs from the eager passes in the {name}"
        if problem := disagreement(self.gradients, eager.gradients, dtype):
            return f"a replay differs from the eager passes: {problem}"
        return None
