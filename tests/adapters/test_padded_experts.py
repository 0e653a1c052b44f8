"""The steps around FP8's products, with torch's products in their place so that nothing hides in rounding."""

import pytest
import torch
import torch.nn.functional as F

from megatron.core._kernels._experts_padded import Products, padded_experts
from megatron.core._kernels._experts_types import ExpertWeights, Layer
from megatron.core._kernels._proof.case import Workload
from megatron.core._kernels._proof.comparison import fault
from megatron.core._kernels._proof.experts import ids_for
from megatron.core._kernels._proof.padded_experts import PaddedExpertsCase
from megatron.core._kernels.activation import Activation
from support.expert_cases import CPU, assert_matches, make_case

MULTIPLE = 16


@pytest.fixture(params=["torch", "triton"])
def backend(request, nan_buffers):
    pytest.importorskip(request.param)
    return request.param


def run(case, backend, assignments=None):
    """The output and gradients, and the groups of rows that each product was given."""
    given = []

    def product(rows, weights, counts):
        assert all(type(count) is int and count % MULTIPLE == 0 for count in counts)
        given.append(rows.split(counts))
        return torch.cat([F.linear(group, weight) for group, weight in zip(given[-1], weights, strict=True)])

    tokens, probs, *weights = case.leaves
    layer = Layer(tokens, probs, ExpertWeights(*weights), case.activation)
    output = padded_experts(layer, case.ids, assignments, backend, Products(product, product, MULTIPLE))
    return [output, *torch.autograd.grad(output, case.leaves, case.grad)], given


def case_with(loads, **options):
    ids = ids_for(loads, 2, CPU)
    case = make_case(tokens=len(ids), experts=len(loads), k=2, **options)
    case.ids = ids
    return case


@pytest.mark.parametrize(
    ("loads", "counts"),
    [
        ([1, 0, 17, 15], [16, 0, 32, 16]),
        ([16, 32], [16, 48]),  # The last expert also takes the row to which invalid pairs point.
        ([0, 5, 0], [0, 16, 16]),
        ([0, 0], [0, 16]),
    ],
)
@pytest.mark.parametrize("knows_loads", [False, True])
def test_padding_changes_no_result(backend, loads, counts, knows_loads):
    case = case_with(loads)
    results, (up, _) = run(case, backend, loads if knows_loads else None)
    assert [len(group) for group in up] == counts
    assert_matches(results, case.expected())


def test_repeated_and_invalid_choices_in_bf16(backend):
    case = make_case(activation=Activation(F.gelu, gated=False), bias=False, dtype=torch.bfloat16)
    assert_matches(run(case, backend)[0], case.expected(), torch.bfloat16)


def test_padding_does_not_move_an_experts_scale(backend):
    case = case_with([3, 20, 7])
    _, (up, down) = run(case, backend)
    for expert, (rows, scaled) in enumerate(zip(up, down, strict=True)):
        own = case.leaves[0][torch.where(case.ids == expert)[0]]
        assert rows.abs().amax(0).equal(own.abs().amax(0))
        assert not scaled[len(own) :].any()


@pytest.mark.parametrize("step", [None, "gather", "act", "combine"])
def test_the_proof_finds_a_fault_that_fp8_would_hide(step, monkeypatch):
    pytest.importorskip("triton")
    from megatron.core._kernels._triton.experts import TritonExperts

    if step:
        right = getattr(TritonExperts, step)
        monkeypatch.setattr(TritonExperts, step, staticmethod(lambda *given: right(*given) * 1.03))
    sizes = {"experts": 4, "hidden": 32, "ffn": 16, "topk": 2, "multiple": MULTIPLE}
    case = PaddedExpertsCase(dtype=torch.bfloat16, function="silu", gated=True, bias=True, **sizes)
    problem = fault(case, "triton", CPU, Workload(16, 1))
    assert "off by" in problem if step else problem is None, problem
