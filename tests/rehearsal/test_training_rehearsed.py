"""With no kernel named, a GPU trains on the fused path, and learns what plain torch learns on one process."""

import inspect
import re
from functools import partial
from typing import NamedTuple

import pytest
import torch
from rehearsed_runs import PACKED, RECOMPUTED, SPLIT_OPTIMIZER, STEPS, reference, rehearsed

from support.rehearsal import memory

pytest.importorskip("triton")
more = pytest.mark.more

CHOSEN = {
    "experts": "triton_fused",
    "router": "triton",
    "activation": "triton",
    "norms": "triton",
    "RoPE": "triton",
    "dropout": "triton",
    "loss": "triton",
}
LAUNCHED = {
    *("_route", "_route_backward", "_losses"),
    *("_count", "_place", "_up", "_product", "_combine", "_down_grad", "_weight_grad"),
    *("_value", "_gradient", "_normalize", "_normalize_backward", "_rotate", "_dropout", "_softmax"),
}
# A GPU's attention draws its own dropout masks, which no other path can repeat.
COMPARABLE = "--attention-dropout 0"
# The logits' values are then seeded noise, so rounding cannot send a token to another expert.
FIXED_ROUTES = f"{COMPARABLE} --moe-router-force-load-balancing --moe-router-dtype fp32"
WINDOW = "--window-size 5,0"
EVALUATED = f"--eval-iters 1 --eval-interval {STEPS}"


class Distance(NamedTuple):
    """Between two runs: the largest relative error of each kind."""

    loss: float
    balancing_loss: float
    grad_norm: float
    gradient: float
    """Of any one parameter, in L2. It is read from Adam's first moment, which averages all the steps'."""

    def is_within(self, limits):
        return all(error <= limit for error, limit in zip(self, limits, strict=True))


# About twice the most that plain torch in bf16 strays from plain torch in fp32, over 12 seeds.
ROUNDING = Distance(loss=2.5e-3, balancing_loss=2e-4, grad_norm=8e-3, gradient=0.06)
ROUNDING_AND_REROUTING = Distance(loss=4e-3, balancing_loss=1.6e-2, grad_norm=8e-2, gradient=0.6)


def distance(got, expected):
    def largest(ours, theirs):
        return float((torch.tensor(ours) / torch.tensor(theirs) - 1).abs().max())

    assert {len(steps) for steps in (*got.figures.values(), *expected.figures.values())} == {STEPS}
    assert got.run.evaluations.keys() == expected.run.evaluations.keys()
    losses = [[*each.figures["lm loss"], *each.run.evaluations.values()] for each in (got, expected)]
    moments = [(got.tensors[key], moment) for key, moment in expected.tensors.items() if ".exp_avg." in key]
    return Distance(
        largest(*losses),
        largest(got.figures["load_balancing_loss"], expected.figures["load_balancing_loss"]),
        largest(got.figures["grad norm"], expected.figures["grad norm"]),
        float(torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in moments]).max()),
    )


def assert_fused(run, flags):
    """The log names the kernels, and they are the ones that ran."""
    (line,) = re.findall(r"kernels: bfloat16 on Rehearsed H100(.*?); proved ", " ".join(run.output.split()))
    chosen = dict(re.findall(r"; (\w+): (\w+)", line))
    assert chosen.items() >= CHOSEN.items() and run.launches.keys() >= LAUNCHED
    if "alltoall" in flags:
        assert chosen["dispatch"] == "triton" and run.launches.keys() >= {"_place_visits", "_copy_fields"}
    suits_cudnn = COMPARABLE in flags and WINDOW not in flags and "--context-parallel-size" not in flags
    assert chosen["attention"] == ("cudnn" if suits_cudnn else "flash")
    operator = "flash" if PACKED in flags else chosen["attention"]  # cuDNN's leaves documents to flash.
    of_evaluation = {"flash"} if EVALUATED in flags else set()  # And evaluation too.
    assert run.attention == {operator, f"{operator} backward"} | of_evaluation


EP = f"--expert-model-parallel-size 2 {SPLIT_OPTIMIZER} --moe-token-dispatcher-type"
# The ranks, the flags that only the rehearsed run gets, and those that the reference gets too.
LAYOUTS = {
    "one rank": (1, "--kernel-audit-interval 2", f"{PACKED} {EVALUATED}"),
    "TP": (2, "--tensor-model-parallel-size 2", WINDOW),
    "TP and SP": (2, f"--tensor-model-parallel-size 2 --sequence-parallel {RECOMPUTED}", PACKED),
    "PP": (2, f"--pipeline-model-parallel-size 2 {RECOMPUTED}", f"{PACKED} {EVALUATED}"),
    "PP, an empty stage": (3, "--pipeline-model-parallel-size 3 --pipeline-model-parallel-layout Et||tL", ""),
    "CP": (2, "--context-parallel-size 2", EVALUATED),
    "CP, documents, a window": (2, f"--context-parallel-size 2 {RECOMPUTED}", f"{PACKED} {WINDOW}"),
    "EP by all-to-all": (2, f"{EP} alltoall --kernel-audit-interval 2", f"{PACKED} {EVALUATED}"),
    "EP by all-gather": (2, f"{EP} allgather {RECOMPUTED}", EVALUATED),
}


def compare(layout, folder, *flags):
    ranks, own, shared = LAYOUTS[layout]
    got = rehearsed(folder / "rehearsed", *flags, shared, own, ranks=ranks)
    assert_fused(got.run, " ".join([*flags, shared, own]))
    return distance(got, reference(folder / "reference", *flags, shared))


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=() if name == "EP by all-to-all" else more) for name in LAYOUTS]
)
def test_a_layout_has_the_references_losses_and_gradients(layout, text, tmp_path):
    found = compare(layout, tmp_path, text, FIXED_ROUTES)
    assert found.is_within(ROUNDING), found


@more
def test_so_has_the_kernel_that_wide_experts_get(text, tmp_path):
    flags = f"{text} {FIXED_ROUTES}"
    got = rehearsed(tmp_path / "rehearsed", flags, f"{EP} alltoall --moe-kernel triton_grouped_mm", ranks=2)
    assert (
        "experts: triton_grouped_mm" in " ".join(got.run.output.split()) and got.run.launches["_weight_grad"]
    )
    found = distance(got, reference(tmp_path / "reference", flags))
    assert found.is_within(ROUNDING), found


@more
@pytest.mark.parametrize("layout", ["one rank", "TP and SP", "EP by all-to-all"])
def test_so_it_has_with_the_routers_own_choices(layout, text, tmp_path):
    found = compare(layout, tmp_path, text, COMPARABLE)
    assert found.is_within(ROUNDING_AND_REROUTING), found


@more
@pytest.mark.parametrize(
    ("routes", "limits"),
    [(FIXED_ROUTES, ROUNDING), (COMPARABLE, ROUNDING_AND_REROUTING)],
    ids=["fixed", "own"],
)
def test_the_limits_are_near_the_noise_of_bf16(routes, limits, text, tmp_path):
    runs = [reference(tmp_path / f"plain{flag}", text, routes, precision=flag) for flag in ("--bf16", "")]
    noise = distance(*runs)
    assert noise.is_within(limits) and noise.gradient > ROUNDING.gradient / 5, noise


def spoil(name, argument, factor):
    """The Triton kernel scales a result. Only in the trainer's process: its proof has found nothing."""
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def run_and_scale(kernel, *args, **kwargs):
        run(kernel, *args, **kwargs)
        if kernel.fn.__name__ == name:
            with memory.unobserved():
                args[list(inspect.signature(kernel.fn).parameters).index(argument)].data.mul_(factor)

    InterpretedFunction.run = run_and_scale


@more
@pytest.mark.parametrize(
    ("fault", "routes", "limits"),
    [
        (("_rotate", "result", 1.05), FIXED_ROUTES, ROUNDING),
        (("_weight_grad", "total", 0.9), FIXED_ROUTES, ROUNDING),
        (("_combine", "tokens", 2), COMPARABLE, ROUNDING_AND_REROUTING),
    ],
    ids=["RoPE 5% too large", "the experts' weight gradient 10% too small", "combine doubled"],
)
def test_a_wrong_kernel_breaks_the_limits(fault, routes, limits, text, tmp_path):
    got = rehearsed(tmp_path / "rehearsed", text, routes, prepare=partial(spoil, *fault))
    found = distance(got, reference(tmp_path / "reference", text, routes))
    assert found.gradient > limits.gradient, found


@more
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(text, tmp_path):
    flags, folder = f"{text} {PACKED} {EP} alltoall --async-save", tmp_path / "resumed"
    unbroken = rehearsed(tmp_path / "unbroken", flags, "--save-interval 1", ranks=2)
    rehearsed(folder, flags, "--exit-interval 2", ranks=2)
    resumed = rehearsed(folder, flags, "--load", folder, ranks=2)
    assert_fused(resumed.run, flags)
    assert resumed.run.column("iteration") == [3]
    assert resumed.figures == unbroken.figures
    torch.testing.assert_close(resumed.tensors, unbroken.tensors, rtol=0, atol=0)
