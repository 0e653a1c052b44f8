"""The trials of the routed experts, and their reference: plain autograd in fp32, one expert at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.core._base import hardware
from megatron.core._kernels._experts_types import ExpertGradients, ExpertWeights, Layer
from megatron.core._kernels._proof.activated import ActivatedCase
from megatron.core._kernels._proof.case import Results, Trial, Workload, normal, widened, with_gradients
from megatron.core._kernels.activation import Activation, input_width
from megatron.core._kernels.backends import load_backend

_WIDEST_TO_FUSE = 1024
"""Up to this width, the passes that fusion saves are expected to outweigh a library's faster main loop."""
_TILE_ROWS = 128
_REFERENCE_ROWS = 1024
"""At a time, so that its fp32 intermediates do not grow with the micro-batch."""


@dataclass(frozen=True, kw_only=True)
class ExpertsCase(ActivatedCase):
    operation: ClassVar[str] = "experts"
    flag: ClassVar[str] = "--moe-kernel"

    experts: int
    """On this rank."""
    hidden: int
    ffn: int
    """After the activation, on this rank."""
    topk: int
    bias: bool = False

    def candidates(self, device: torch.device) -> Sequence[str]:
        """List the back ends, with those first that add weight gradients in fp32."""
        if device.type == "cpu":
            return "cpp", "torch"
        if self.dtype.itemsize > 2:  # Our products would use no tensor cores.
            return "triton_grouped_mm", "grouped_mm", "torch"
        fused = ("triton_fused",) if self.ffn <= _WIDEST_TO_FUSE else ()
        # Elsewhere `grouped_mm` is a loop that reads the group sizes on the host.
        is_one_kernel = self.dtype == torch.bfloat16 and hardware.capability(device)[0] in (9, 10)
        unfused = ("triton_grouped_mm", "triton") if is_one_kernel else ("triton", "triton_grouped_mm")
        return *fused, "triton_cuda", *unfused, "cuda", "grouped_mm", "torch"

    def unsuitable(self, kernel: str, device: torch.device) -> str | None:
        return load_backend(kernel).unsuitable(device, self.dtype, self.activation, self.hidden, self.ffn)

    def trials(self, device: torch.device, workload: Workload) -> Iterator[Trial]:
        weights = self.random_weights(device)
        for name, sizes in self._groups(workload.tokens * self.topk):
            inputs = ExpertInputs.make(ids_for(sizes, self.topk, device), weights, self.activation)
            yield Trial(name, inputs.run, inputs.expected, inputs=[inputs.expert_ids, inputs.layer.probs])

    def random_weights(self, device: torch.device) -> ExpertWeights:
        """Draw the experts' weights.

        With tokens of -1, 0 and 1, the first product is exact, so rounding cannot flip the slope of a
        ReLU or a clamp.
        """
        width = input_width(self.ffn, self.gated)
        step = 2.0 ** -(self.hidden.bit_length() // 2)
        w1 = _small_integers((self.experts, width, self.hidden), device, self.dtype, seed=1).mul_(step)
        w2 = normal((self.experts, self.hidden, self.ffn), device, self.dtype, seed=2).mul_(self.ffn**-0.5)
        if not self.bias:
            return ExpertWeights(w1, w2)
        b1 = _small_integers((self.experts, width), device, self.dtype, seed=3).mul_(step)
        return ExpertWeights(w1, w2, b1, normal((self.experts, self.hidden), device, self.dtype, seed=4))

    def _groups(self, rows: int) -> Iterator[tuple[str, list[int]]]:
        """Return the rows of each expert."""
        experts = self.experts
        yield "a balanced micro-batch", [max(rows // experts, 1)] * experts
        yield "a skewed micro-batch", [rows >> (experts - expert) for expert in range(experts)]
        edges = [0, 1, _TILE_ROWS, _TILE_ROWS + 1]
        for first in range(0, len(edges), experts):
            sizes = edges[first : first + experts]
            yield f"groups of {', '.join(map(str, sizes))} rows", sizes + [0] * (experts - len(sizes))


@dataclass
class ExpertInputs:
    layer: Layer
    expert_ids: Tensor
    grad: Tensor

    @classmethod
    def make(cls, expert_ids: Tensor, weights: ExpertWeights, activation: Activation) -> "ExpertInputs":
        device, dtype = expert_ids.device, weights.w2.dtype
        shape = len(expert_ids), weights.w2.shape[1]
        probs = widened(normal(expert_ids.shape, device, dtype, seed=5)).sigmoid()
        layer = Layer(_small_integers(shape, device, dtype, seed=6), probs, weights, activation)
        return cls(layer, expert_ids, normal(shape, device, dtype, seed=7))

    @torch.no_grad()
    def run(self, kernel: str, assignments: int | None = None) -> Results:
        """Return the output and every gradient.

        Those of the weights are added to ones, and listed by expert.
        """
        layer, backend = self.layer, load_backend(kernel)
        into = ExpertGradients._make(
            w if w is None else torch.ones_like(w, dtype=layer.probs.dtype) for w in layer.weights
        )
        output, saved = backend.forward(layer, self.expert_ids, assignments, True)
        d_tokens, d_probs = backend.backward(layer, saved, self.grad, into)
        results = {"output": output, "gradient of tokens": d_tokens, "gradient of probs": d_probs}
        for name, totals in into._asdict().items():
            for expert, total in enumerate(() if totals is None else totals):
                results[f"gradient of {name} of expert {expert}"] = total
        return results

    def expected(self) -> Iterator[tuple[str, Tensor]]:
        for name, value in reference(self.layer, self.expert_ids, self.grad):
            yield name, value + 1 if "of expert" in name else value


def reference(layer: Layer, expert_ids: Tensor, grad: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield each expert's weight gradients, then the output and the gradients of the tokens and probs."""
    tokens, probs, weights, activation = layer

    def one_expert(
        x: Tensor, s: Tensor, w1: Tensor, w2: Tensor, b1: Tensor | None = None, b2: Tensor | None = None
    ) -> Tensor:
        return s[:, None] * F.linear(activation(F.linear(x, w1, b1)), w2, b2)

    output, d_tokens = (torch.zeros_like(tokens, dtype=probs.dtype) for _ in range(2))
    d_probs = torch.zeros_like(probs)
    for expert in range(len(weights.w1)):
        own = {name: widened(w[expert]) for name, w in weights._asdict().items() if w is not None}
        d_own = {name: torch.zeros_like(weight) for name, weight in own.items()}
        for pairs in (expert_ids == expert).nonzero().split(_REFERENCE_ROWS):
            token, slot = pairs.unbind(1)
            inputs = {"tokens": widened(tokens[token]), "probs": probs[token, slot]} | own
            results = with_gradients(one_expert, inputs, {"output": grad[token]})
            output.index_put_((token,), results["output"], accumulate=True)
            d_tokens.index_put_((token,), results["gradient of tokens"], accumulate=True)
            d_probs[token, slot] = results["gradient of probs"]
            for name, total in d_own.items():
                total += results.pop(f"gradient of {name}")
        for name, total in d_own.items():
            yield f"gradient of {name} of expert {expert}", total
    yield "output", output
    yield "gradient of tokens", d_tokens
    yield "gradient of probs", d_probs


def ids_for(sizes: Sequence[int], topk: int, device: torch.device) -> Tensor:
    """Draw shuffled choices [T, topk] that give expert e `sizes[e]` rows. At least one goes nowhere."""
    ids = [expert for expert, size in enumerate(sizes) for _ in range(size)]
    padded = torch.tensor(ids + [-1] * (topk - len(ids) % topk), device="cpu")
    order = torch.randperm(len(padded), generator=torch.Generator().manual_seed(0), device="cpu")
    return padded[order].view(-1, topk).to(device)


def _small_integers(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype, seed: int) -> Tensor:
    return normal(shape, device, dtype, seed).round_().clamp_(-1, 1)
