"""A kernel that goes wrong in the middle of a run stops it, and the last good step is kept."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from planted_kernels import replace_forward

from megatron.core._kernels._experts_torch import GroupedMmGemms
from support import rehearsal
from support.trainer import MOCK, MOE, TINY, pretrain, pretrain_each

RUN = TINY, MOCK, MOE, "--bf16 --train-iters 6 --moe-kernel grouped_mm"
TWO_RANKS = "--expert-model-parallel-size 2 --use-distributed-optimizer --overlap-grad-reduce"
PASSES_IN_A_STEP = 2


def fail_on_rank_1(part, good_steps):
    """Once: the pass after that is right again, so only the numbers that training used can show it."""
    if dist.get_rank() != 1:
        return
    calls, weight_grad = itertools.count(), GroupedMmGemms.weight_grad

    def forward(layer, output):
        if next(calls) // PASSES_IN_A_STEP == good_steps:
            output[3] += output.abs().max()
        return output

    def doubled(gemms, total, grad, rows, ends):
        is_bad = next(calls) // (4 * PASSES_IN_A_STEP) == good_steps
        weight_grad(gemms, total, grad * (1 + is_bad), rows, ends)

    if part == "output":
        replace_forward("grouped_mm", forward)
    else:
        GroupedMmGemms.weight_grad = doubled


@pytest.mark.parametrize("part", ["output", "gradient of w1"])
def test_a_mismatch_saves_the_last_good_step_and_names_the_kernel(part, tmp_path):
    flags = *RUN, TWO_RANKS, "--kernel-audit-interval 2"
    stopped = pretrain(
        *flags, "--save", tmp_path, ranks=2, prepare=partial(fail_on_rank_1, part, 3), check=False
    )
    assert stopped.status and "iteration 4: on rank 1, the experts' kernel grouped_mm" in stopped.output
    assert f"its {part} is off" in stopped.output
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text().strip() == "3"
    resumed, whole = pretrain_each([[*flags, "--load", tmp_path], flags], ranks=2)
    assert resumed.column("lm loss") == whole.column("lm loss")[3:]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"),
        (1, "--swiglu --disable-bias-linear --moe-expert-capacity-factor 0.5 --grad-reduce-in-bf16"),
        (1, "--squared-relu --micro-batch-size 1 --global-batch-size 16 --num-experts 32"),
        (2, f"{TWO_RANKS} --moe-token-dispatcher-type alltoall --global-batch-size 8"),
        (2, "--pipeline-model-parallel-size 2 --moe-layer-freq [0,1]"),
        (2, "--tensor-model-parallel-size 2 --sequence-parallel"),
    ],
)
def test_an_audit_of_a_good_kernel_changes_nothing(ranks, flags):
    commands = [[*RUN, flags, f"--kernel-audit-interval {interval}"] for interval in (1, 0)]
    audited, plain = pretrain_each(commands, ranks=ranks)
    assert audited.column("lm loss") == plain.column("lm loss") and len(plain.steps) == 6


@pytest.mark.more
def test_an_audit_keeps_the_rules_of_a_gpu():
    flags = "--train-iters 2 --kernel-audit-interval 2", TWO_RANKS
    assert len(rehearsal.pretrain(*RUN, *flags, ranks=2, limits_waits=False).steps) == 2


def test_a_resume_says_when_its_kernels_differ(tmp_path):
    _, same, other = pretrain_each(
        [
            [*RUN, "--exit-interval 2 --save", tmp_path],
            [*RUN, "--load", tmp_path],
            [*RUN, "--moe-kernel torch --load", tmp_path],
        ]
    )
    assert "the kernels differ" not in same.output
    assert "the last bits may too (experts: torch, was grouped_mm)" in other.output


def without_room():
    from megatron.core._kernels._proof import audit

    def reference(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    audit.reference = reference


def test_an_audit_that_does_not_fit_is_skipped(capfd):
    run = pretrain(*RUN, "--kernel-audit-interval 2", prepare=without_room)
    assert len(run.steps) == 6 and "audit was skipped" in run.output + capfd.readouterr().err
