"""The trials of the steps between the products of FP8 experts.

Torch's products stand in for the library's, since rounding to FP8 would hide a kernel's small faults.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.core._kernels._experts_padded import Products, padded_experts
from megatron.core._kernels._experts_types import ExpertWeights, Layer
from megatron.core._kernels._proof.case import Results, Trial, Workload, widened, with_gradients
from megatron.core._kernels._proof.experts import ExpertInputs, ExpertsCase, ids_for


@dataclass(frozen=True, kw_only=True)
class PaddedExpertsCase(ExpertsCase):
    multiple: int

    def candidates(self, device: torch.device) -> Sequence[str]:
        return ("torch",) if device.type == "cpu" else ("triton", "torch")

    def trials(self, device: torch.device, workload: Workload) -> Iterator[Trial]:
        weights = self.random_weights(device)
        for name, sizes in self._groups(workload.tokens * self.topk):
            inputs = ExpertInputs.make(ids_for(sizes, self.topk, device), weights, self.activation)
            yield Trial(name, partial(self._run, inputs), inputs.expected)

    def _run(self, inputs: ExpertInputs, kernel: str) -> Results:
        """Run the kernel, and name and offset the results as `ExpertInputs.run` does."""

        def experts(tokens: Tensor, probs: Tensor, *weights: Tensor) -> Tensor:
            layer = Layer(tokens, probs, ExpertWeights(*weights), self.activation)
            products = Products(_product, _product, self.multiple)
            return padded_experts(layer, inputs.expert_ids, None, kernel, products)

        tokens, probs, weights, _ = inputs.layer
        matrices = {name: weight for name, weight in weights._asdict().items() if weight is not None}
        leaves = {"tokens": tokens, "probs": probs} | matrices
        results = with_gradients(experts, leaves, {"output": inputs.grad})
        for name in matrices:
            for expert, gradient in enumerate(results.pop(f"gradient of {name}")):
                results[f"gradient of {name} of expert {expert}"] = widened(gradient) + 1
        return results


def _product(rows: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
    groups = zip(rows.split(counts), weights.unbind(), strict=True)
    return torch.cat([F.linear(group, weight) for group, weight in groups])
