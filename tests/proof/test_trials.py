"""The trials pass a right kernel, and catch each way in which one can be wrong."""

import itertools
import re

import pytest
import torch

from megatron.core._kernels._experts_torch import GroupedMmGemms, TorchExperts
from megatron.core._kernels._proof.case import Case, Trial, Workload
from megatron.core._kernels._proof.comparison import fault, fault_in
from megatron.core._kernels._proof.experts import ExpertsCase
from megatron.core._kernels._proof.loss import LossCase
from megatron.core._kernels._proof.rows import ActivationCase, DropoutCase, NormCase, RopeCase, SinkhornCase

CPU, BF16 = torch.device("cpu"), torch.bfloat16
EXPERTS = ExpertsCase(dtype=BF16, experts=8, hidden=32, ffn=400, topk=2, function="silu", gated=True)
WORKLOAD = Workload(length=256, batch=2)
FORWARD, WEIGHT_GRAD, COMBINE = GroupedMmGemms.forward, GroupedMmGemms.weight_grad, TorchExperts.combine
CALLS = itertools.count()


def wrong_past_384_columns(gemms, rows, weights, ends):
    return FORWARD(gemms, rows[:, :384].contiguous(), weights[..., :384].contiguous(), ends)


def wrong_past_300_rows_of_an_expert(gemms, rows, weights, ends):
    product = FORWARD(gemms, rows, weights, ends)
    product[int(ends[-2]) + 300 :] = 0
    return product


def skips_the_row_after_a_tile(gemms, rows, weights, ends):
    product, starts = FORWARD(gemms, rows, weights, ends), [0, *ends.tolist()]
    for start, end in itertools.pairwise(starts):
        if end - start == 129:
            product[end - 1] = torch.empty_like(product[0])
    return product


def skips_groups_of_one_row(gemms, total, grad, rows, ends):
    is_single = ends.diff(prepend=ends.new_zeros(1)) == 1
    before = total.clone()
    WEIGHT_GRAD(gemms, total, grad, rows, ends)
    total[is_single] = before[is_single]


def overwrites_main_grad(gemms, total, grad, rows, ends):
    WEIGHT_GRAD(gemms, total.zero_(), grad, rows, ends)


def spoils_empty_groups(gemms, total, grad, rows, ends):
    WEIGHT_GRAD(gemms, total, grad, rows, ends)
    is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
    total[is_empty] += torch.empty_like(total[is_empty])


def races(experts, rows, plan):
    return COMBINE(experts, rows, plan) * (1 + 2**-8 * (next(CALLS) % 4 > 1))


@pytest.mark.parametrize(
    ("owner", "method", "planted", "finding"),
    [
        (GroupedMmGemms, "forward", wrong_past_384_columns, "balanced"),
        (GroupedMmGemms, "forward", wrong_past_300_rows_of_an_expert, "skewed"),
        (GroupedMmGemms, "forward", skips_the_row_after_a_tile, "129 rows.*nan"),
        (GroupedMmGemms, "weight_grad", skips_groups_of_one_row, "gradient of w1 of expert 1 "),
        (GroupedMmGemms, "weight_grad", overwrites_main_grad, "gradient of w1 of expert 0 "),
        (GroupedMmGemms, "weight_grad", spoils_empty_groups, "expert 0 is off by nan"),
        (TorchExperts, "combine", races, "differs between two runs"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_in_the_experts_is_found(monkeypatch, owner, method, planted, finding):
    assert fault(EXPERTS, "grouped_mm", CPU, WORKLOAD) is None
    monkeypatch.setattr(owner, method, planted)
    assert re.search(finding, fault(EXPERTS, "grouped_mm", CPU, WORKLOAD))


def scaled(result):
    """Five percent more, in place, of a tensor or of the first of several."""
    (result if isinstance(result, torch.Tensor) else result[0]).mul_(1.05)
    return result


NORM = NormCase(dtype=BF16, width=40, has_bias=True, zero_centered=True, fp32_input=False)
ACTIVATION = ActivationCase(dtype=BF16, ffn=24, function="silu", gated=True)
OTHERS = [
    (NORM, "norm", "forward"),
    (NORM, "norm", "backward"),
    (ACTIVATION, "activation", "value"),
    (ACTIVATION, "activation", "gradient"),
    (RopeCase(dtype=BF16, heads=2, key_heads=1, channels=8, interleaved=False), "rope", "turn"),
    (DropoutCase(dtype=BF16, width=24), "dropout", "drop"),
    (SinkhornCase(dtype=BF16, experts=4, fp64_logits=False), "sinkhorn", "offsets"),
    (LossCase(dtype=BF16, hidden=16, rows=40), "softmax", "softmax_"),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("case", "module", "function"), OTHERS, ids=[f"{m}.{f}" for _, m, f in OTHERS])
def test_a_fault_in_another_operation_is_found(monkeypatch, case, module, function):
    kernels = pytest.importorskip(f"megatron.core._kernels._triton.{module}")
    case, true = Case.from_json(case.to_json()), getattr(kernels, function)
    assert fault(case, "triton", CPU, Workload(4, 2)) is None
    monkeypatch.setattr(kernels, function, lambda *arguments: scaled(true(*arguments)))
    assert "is off by" in fault(case, "triton", CPU, Workload(4, 2))


def test_an_output_must_repeat_even_where_the_gradients_need_not():
    def trial(unsteady):
        runs = itertools.count()
        exact = {"output": torch.ones(4), "gradient of input": torch.ones(4)}
        return Trial(
            "a case", lambda _: exact | {unsteady: exact[unsteady] + 1e-6 * next(runs)}, exact.copy, False
        )

    assert fault_in(trial("gradient of input"), "cudnn", torch.float32) is None
    assert "output differs between two runs" in fault_in(trial("output"), "cudnn", torch.float32)
