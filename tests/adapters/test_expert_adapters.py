"""`--moe-kernel grouped_gemm` and `transformer_engine`, against stand-ins for the libraries."""

import sys
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from adapter_support import install, uninstall

from megatron.core._base.errors import UserError
from megatron.core._kernels._proof.comparison import disagreement
from megatron.core._kernels.activation import Activation
from megatron.core._kernels.experts import routed_experts
from support.expert_cases import choose_backend, trial_inputs
from support.ranks import launch

CALLED = {
    "grouped_gemm": ("grouped_gemm.backend", "gmm"),
    "transformer_engine": ("transformer_engine.pytorch.cpp_extensions", "general_grouped_gemm"),
}
SWIGLU, CPU, BF16 = Activation(F.silu, True), torch.device("cpu"), torch.bfloat16
pytestmark = pytest.mark.parametrize("name", CALLED)


def shifted(tensor):
    """The same values, one element into a buffer."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


def _matches_the_reference(name):
    install()
    torch.use_deterministic_algorithms(True)  # Fresh memory is NaN.
    for sizes in ([0, 1, 37, 0, 8], [0, 0, 0], [0, 50]):
        case = trial_inputs(sizes)
        assert disagreement(case.run(name), case.expected(), BF16) is None

    case = trial_inputs([5, 0, 12], bias=False)
    tokens, probs, weights, _ = case.layer
    w1, w2 = (shifted(w).requires_grad_() for w in weights[:2])
    w1.main_grad = shifted(torch.ones_like(w1, dtype=torch.float32))
    routed_experts(tokens, case.expert_ids, probs, type(weights)(w1, w2), SWIGLU, name).backward(case.grad)
    totals = {"w1": w1.main_grad, "w2": w2.grad.float() + 1}
    results = {f"gradient of {w} of expert {e}": totals[w][e] for w in totals for e in range(3)}
    expected = dict(case.expected())
    assert w1.grad is None
    assert disagreement(results, {key: expected[key] for key in results}, BF16) is None
    assert len(set(import_module(CALLED[name][0]).calls)) == 3


def test_forward_and_backward_match_the_reference(name):
    launch(1, _matches_the_reference, name)


def _refusals(name):
    def refused(reason, dtype=BF16, hidden=24):
        with pytest.raises(UserError, match=f"--moe-kernel {name} cannot be used: .*{reason}"):
            choose_backend(name, CPU, dtype, SWIGLU, hidden, 40)

    uninstall()
    refused(f"needs {name}.*pip install")
    del sys.modules[name]
    install(runs_on="cuda")
    refused("needs a GPU")
    install()
    refused("does not take torch.float32", dtype=torch.float32)
    refused("multiples of 8", hidden=20)
    assert choose_backend("auto", CPU, BF16, SWIGLU, 24, 40) == "cpp"

    module, function = import_module(CALLED[name][0]), CALLED[name][1]
    right = getattr(module, function)

    def wrong(first, *rest, **options):
        return right(2 * first if torch.is_tensor(first) else [2 * x for x in first], *rest, **options)

    setattr(module, function, wrong)
    refused("it is wrong on this machine")


def test_it_is_never_automatic_and_says_why_it_cannot_be_used(name):
    launch(1, _refusals, name)
