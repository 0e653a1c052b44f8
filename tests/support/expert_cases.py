"""Inputs for the routed experts, and what a float64 loop over experts in plain autograd makes of them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from megatron.core._kernels._proof import choice
from megatron.core._kernels._proof.experts import ExpertInputs, ExpertsCase, ids_for
from megatron.core._kernels.activation import Activation, gelu_tanh, quick_gelu, squared_relu
from megatron.core._kernels.experts import ExpertWeights, routed_experts

FUNCTIONS = [F.gelu, gelu_tanh, F.silu, F.relu, squared_relu, quick_gelu]
SWIGLU = Activation(F.silu, gated=True)
CPU = torch.device("cpu")
NAMES = ["output", "d_tokens", "d_probs", "d_w1", "d_w2", "d_b1", "d_b2"]
# Of the largest expected value.
TOLERANCE = {torch.float64: 1e-13, torch.float32: 3e-6, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def plain_activation(pre, activation):
    if not activation.gated:
        return activation.function(pre)
    gate, up = pre.chunk(2, dim=-1)
    limit = activation.limit or torch.inf
    return activation.function(gate.clamp(max=limit)) * (up.clamp(-limit, limit) + activation.offset)


@dataclass
class Case:
    ids: torch.Tensor
    grad: torch.Tensor
    leaves: list  # tokens, probs and the weights
    activation: Activation

    def forward(self, backend, **options):
        tokens, probs, *weights = self.leaves
        return routed_experts(
            tokens, self.ids, probs, ExpertWeights(*weights), self.activation, backend, **options
        )

    def run(self, backend, **options):
        output = self.forward(backend, **options)
        return [output, *torch.autograd.grad(output, self.leaves, self.grad)]

    def expected(self):
        leaves = [leaf.detach().double().requires_grad_() for leaf in self.leaves]
        tokens, probs, w1, w2, *biases = leaves
        output = torch.zeros_like(tokens)
        for e in range(len(w1)):
            b1, b2 = [bias[e] for bias in biases] or [None, None]
            token, slot = torch.where(self.ids == e)
            active = plain_activation(F.linear(tokens[token], w1[e], b1), self.activation)
            output = output.index_add(0, token, F.linear(active, w2[e], b2) * probs[token, slot, None])
        return [output, *torch.autograd.grad(output, leaves, self.grad.double())]

    def check(self, backend, **options):
        assert_matches(self.run(backend, **options), self.expected(), self.grad.dtype)


def make_case(
    tokens=37, hidden=24, ffn=16, experts=5, k=3, activation=SWIGLU, bias=True, dtype=torch.float32
):
    """Ids include invalid ones on both sides and repeats within a token; expert 1 is idle."""
    generator = torch.Generator().manual_seed(tokens + hidden)
    width = ffn * (1 + activation.gated)

    def normal(*shape, std=1.0):
        return (torch.randn(shape, generator=generator, dtype=torch.float64) * std).to(dtype)

    ids = torch.randint(-1, experts + 1, (tokens, k), generator=generator)
    probs = torch.rand(tokens, k, generator=generator, dtype=torch.promote_types(dtype, torch.float32))
    leaves = [normal(tokens, hidden), probs]
    leaves += [normal(experts, width, hidden, std=hidden**-0.5), normal(experts, hidden, ffn, std=ffn**-0.5)]
    leaves += [normal(experts, width), normal(experts, hidden)] if bias else []
    leaves = [leaf.requires_grad_() for leaf in leaves]
    return Case(ids.masked_fill(ids == 1, 0), normal(tokens, hidden), leaves, activation)


def choose_backend(asked, device, dtype, activation, hidden, ffn):
    """What `--moe-kernel asked` comes to, decided afresh."""
    case = ExpertsCase(
        dtype=dtype,
        experts=4,
        hidden=hidden,
        ffn=ffn,
        topk=2,
        function=activation.name,
        gated=activation.gated,
    )
    try:
        return choice.decide_for_a_run([choice.Request(case, asked)], device, choice.Workload(8, 1))[0].kernel
    finally:
        choice._decided.clear()


def trial_inputs(sizes, bias=True):
    """A bf16 layer of 24 x 40 whose experts get so many rows."""
    case = ExpertsCase(
        dtype=torch.bfloat16,
        experts=len(sizes),
        hidden=24,
        ffn=40,
        topk=2,
        function="silu",
        gated=True,
        bias=bias,
    )
    return ExpertInputs.make(ids_for(sizes, 2, CPU), case.random_weights(CPU), SWIGLU)


def assert_matches(actual, expected, dtype=torch.float32):
    for name, got, want in zip(NAMES[: len(expected)], actual, expected, strict=True):
        limit = TOLERANCE[dtype] * (want.abs().max().item() if want.numel() else 0)
        assert_close(got.double(), want, rtol=0, atol=limit, msg=lambda text, name=name: f"{name}: {text}")
