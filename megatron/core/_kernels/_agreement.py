"""Comparing a kernel with its reference: at a back end's first use, and in `tools/gpu_check.py`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.core._errors import RunError
from megatron.core._kernels._autograd import no_autocast
from megatron.core._kernels._experts_torch import LoopGemms, TorchExperts
from megatron.core._kernels._experts_types import Backend, ExpertGradients, ExpertWeights, Layer
from megatron.core._kernels.activation import Activation

Results = Mapping[str, Tensor]
# Of the relative L2 error. fp32 leaves room for TF32, which a user may have switched on.
_TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 2e-3, torch.float64: 1e-10}
_TOLERANCE[torch.float8_e5m2] = 0.15  # Rounding the operands alone costs up to 6%.


def disagreement(results: Results, expected: Results, dtype: torch.dtype) -> str | None:
    """The first result that is too far from the expected one, and by how much."""
    for name, want in expected.items():
        error, size = ((results[name].to(want.dtype) - want).norm().item(), want.norm().item())
        if not error <= _TOLERANCE[dtype] * size:
            return f"its {name} is off by {error / max(size, 1e-30):.2g} of the reference"
    return None


def require_agreement(backend: str, results: Results, expected: Results, dtype: torch.dtype) -> None:
    if problem := disagreement(results, expected, dtype):
        raise RunError(
            f"--moe-kernel {backend} is wrong on this machine: on a small {dtype} case, {problem}. "
            "Train with --moe-kernel auto; `megatron gpu-check` finds the back ends that are right."
        )


@contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """Work in the middle of a forward pass, unseen by its autocast, grad mode and recomputation."""
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x)
    with torch.inference_mode(False), hooks, no_autocast(torch.empty(0, device=device)):
        yield


@dataclass
class ExpertCase:
    layer: Layer
    expert_ids: Tensor
    grad: Tensor

    @classmethod
    def make(
        cls,
        expert_ids: Tensor,
        shape: tuple[int, int, int],
        activation: Activation,
        dtype: torch.dtype,
        bias: bool,
    ) -> "ExpertCase":
        """Random inputs for a second matrix of `shape`, [E, h, f], on the device of `expert_ids`."""
        (experts, hidden, ffn), device = shape, expert_ids.device
        generator = torch.Generator(device).manual_seed(0)

        def normal(*size: int) -> Tensor:
            return torch.randn(size, generator=generator, device=device, dtype=dtype)

        def whole(*size: int) -> Tensor:  # H is then exact, so rounding cannot flip the slope of a ReLU.
            return torch.randint(-1, 2, size, generator=generator, device=device, dtype=dtype)

        width, step = ffn * (1 + activation.gated), 2.0 ** -(hidden.bit_length() // 2)
        biases = (whole(experts, width) * step, normal(experts, hidden)) if bias else ()
        weights = ExpertWeights(whole(experts, width, hidden) * step, normal(*shape) * ffn**-0.5, *biases)
        probs = normal(*expert_ids.shape).to(torch.promote_types(dtype, torch.float32)).sigmoid()
        layer = Layer(whole(len(expert_ids), hidden), probs, weights, activation)
        return cls(layer, expert_ids, normal(len(expert_ids), hidden))

    @torch.no_grad()
    def run(self, backend: Backend, assignments: int | None = None) -> Results:
        """The output and every gradient. Those of the weights are added to ones."""
        layer = self.layer
        into = ExpertGradients._make(
            w if w is None else torch.ones_like(w, dtype=layer.probs.dtype) for w in layer.weights
        )
        output, saved = backend.forward(layer, self.expert_ids, assignments, True)
        d_tokens, d_probs = backend.backward(layer, saved, self.grad, into)
        gradients = {"tokens": d_tokens, "probs": d_probs} | into._asdict()
        return {"output": output} | {f"gradient of {k}": v for k, v in gradients.items() if v is not None}

    def expected(self) -> Results:
        """From one `mm` per expert, in at least fp32."""
        tokens, probs, weights, activation = self.layer
        wide = ExpertWeights._make(w if w is None else w.to(probs.dtype) for w in weights)
        layer = Layer(tokens.to(probs.dtype), probs, wide, activation)
        return ExpertCase(layer, self.expert_ids, self.grad.to(probs.dtype)).run(TorchExperts(LoopGemms()))


def ids_for(sizes: list[int], topk: int, device: torch.device) -> Tensor:
    """Shuffled choices [T, topk] that give expert e `sizes[e]` rows. At least one goes nowhere."""
    ids = [expert for expert, size in enumerate(sizes) for _ in range(size)]
    padded = torch.tensor(ids + [-1] * (topk - len(ids) % topk), device="cpu")
    order = torch.randperm(len(padded), generator=torch.Generator().manual_seed(0), device="cpu")
    return padded[order].view(-1, topk).to(device)
