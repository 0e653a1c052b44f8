"""One real pass through the experts, kept to be compared with the reference.

A proof at start-up cannot see a rare race, or a card that fails once it is hot. This checks the very numbers
that training used, not those of a second run.
"""

from typing import Any

import torch
from torch import Tensor

from megatron.core._kernels._experts_types import ExpertWeights, Layer
from megatron.core._kernels._proof.comparison import disagreement_beyond
from megatron.core._kernels._proof.experts import reference
from megatron.core._parallel import weight_pass

_TOLERANCE = 0.1
"""Real gradients cancel more than a trial's do, and a false alarm would end a good run."""
_SAMPLED_ROWS = 16
"""Of each expert's matrices, whose whole gradients there is no room to copy."""


class Recording:
    """Keeps a forward pass that has just ended, and then its backward. `turn` moves the sampled rows."""

    def __init__(self, layer: Layer, expert_ids: Tensor, output: Tensor, turn: int) -> None:
        tokens, probs, weights, activation = layer
        wide_probs = probs.detach().to(torch.promote_types(tokens.dtype, torch.float32), copy=True)
        self._layer = Layer(tokens.detach().clone(), wide_probs, weights, activation)
        self._expert_ids, self._turn = expert_ids.clone(), turn
        self._results = {"output": output.detach().clone()}
        self._grad: Tensor | None = None
        self._before: dict[str, Tensor] = {}
        # fp16 gradients underflow by design, and rounding may flip a slope that jumps.
        slope_jumps = activation.name in ("relu", None) or activation.limit is not None
        checks_backward = tokens.dtype != torch.float16 and not slope_jumps
        if output.grad_fn and checks_backward:
            output.grad_fn.register_prehook(self._before_backward)
            output.grad_fn.register_hook(self._after_backward)

    def problem(self) -> str | None:
        """Say what differs from the reference. Call it before the weights change."""
        tokens, probs, weights, activation = self._layer
        detached = ExpertWeights._make(w if w is None else w.detach() for w in weights)
        grad = torch.zeros_like(tokens) if self._grad is None else self._grad
        expected: dict[str, list[Tensor]] = {name: [] for name in self._results}
        for label, value in reference(Layer(tokens, probs, detached, activation), self._expert_ids, grad):
            name, of_expert, _ = label.partition(" of expert")
            if name in expected:
                expected[name].append(value[self._rows(len(value))].clone() if of_expert else value)
        joined = {name: torch.cat(parts) for name, parts in expected.items()}
        finite = {name: value for name, value in joined.items() if value.to(tokens.dtype).isfinite().all()}
        return disagreement_beyond(_TOLERANCE, self._results, finite)

    def _rows(self, count: int) -> slice:
        first = self._turn * _SAMPLED_ROWS % count
        return slice(first, first + _SAMPLED_ROWS)

    def _samples(self) -> dict[str, Tensor]:
        weights = self._layer.weights
        samples = {}
        for name, weight in ("gradient of w1", weights.w1), ("gradient of w2", weights.w2):
            if (total := getattr(weight, "main_grad", None)) is not None:
                weight_pass.settle(total)
                rows = total[:, self._rows(total.shape[1])]
                samples[name] = rows.to(torch.float32, copy=True).flatten(0, 1)
        return samples

    def _before_backward(self, grads: tuple[Tensor, ...]) -> None:
        self._grad, self._before = grads[0].detach().clone(), self._samples()

    def _after_backward(self, d_inputs: tuple[Any, ...], _: Any) -> None:
        _, d_tokens, d_probs = d_inputs[:3]
        for name, value in ("gradient of tokens", d_tokens), ("gradient of probs", d_probs):
            if value is not None:
                self._results[name] = value.detach().clone()
        self._results |= {name: after - self._before[name] for name, after in self._samples().items()}
