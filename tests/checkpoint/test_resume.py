"""A resumed run against the unbroken one: bitwise in the same layout, up to rounding in any other."""

import pytest
import torch
from saved_runs import EP2, HARDEST, assert_identical, curve, stored

from support.trainer import pretrain_each

# Attention dropout is outside the promise that layouts agree. A large epsilon keeps Adam from turning the
# rounding error of a gradient that should be zero into a whole step.
ANY_LAYOUT = f"{HARDEST} --attention-dropout 0 --adam-eps 1e-4 --train-iters 5"
LAYOUTS = {
    1: [""],
    2: [
        "--tensor-model-parallel-size 2 --sequence-parallel",
        f"--tensor-model-parallel-size 2 --expert-tensor-parallel-size 1 {EP2}",
        "--pipeline-model-parallel-size 2",
        "--context-parallel-size 2",
    ],
    4: [f"{EP2} --expert-tensor-parallel-size 2 --tensor-model-parallel-size 2 --sequence-parallel"],
}


@pytest.mark.parametrize(
    "flags",
    [
        f"--bf16 {EP2} --overlap-grad-reduce --overlap-param-gather --eval-interval 2 --eval-iters 1",
        "--fp16 --initial-loss-scale 262144 --loss-scale-window 2 --hysteresis 1 --async-save "
        "--pipeline-model-parallel-size 2 --rampup-batch-size 2 2 8 --dataloader-type cyclic",
    ],
    ids=["bf16", "fp16"],
)
def test_the_same_layout_resumes_bitwise(flags, tiny, tmp_path):
    common, broken = (tiny, HARDEST, flags, "--train-iters 6"), tmp_path / "broken"
    again = *common, "--load", broken, "--save", broken, "--exit-interval 3"
    whole, first, second = pretrain_each([(*common, "--save", tmp_path / "whole"), again, again], ranks=2)
    assert (first.column("iteration"), second.column("iteration")) == ([1, 2, 3], [4, 5, 6])
    assert curve(first, second) == curve(whole) and "may repeat" not in second.output
    assert first.evaluations | second.evaluations == whole.evaluations
    assert_identical(stored(broken, 6), stored(tmp_path / "whole", 6))


def test_any_other_layout_resumes_up_to_rounding(tiny, tmp_path):
    """Weights, both moments and the expert bias are compared after two more steps."""
    source = tmp_path / "source"
    (whole,) = pretrain_each([(tiny, ANY_LAYOUT, EP2, "--save-interval 3 --save", source)], ranks=2)
    expected, state = stored(source, 5)
    assert {key.split(".")[2] for key in expected if key.startswith("optimizer")} == {"exp_avg", "exp_avg_sq"}
    for ranks, layouts in LAYOUTS.items():
        roots = [tmp_path / f"{ranks}-{number}" for number in range(len(layouts))]
        common = tiny, ANY_LAYOUT, "--ckpt-step 3 --load", source
        runs = pretrain_each([(*common, x, "--save", r) for x, r in zip(layouts, roots, strict=True)], ranks)
        for layout, root, run in zip(layouts, roots, runs, strict=True):
            assert run.column("lm loss") == pytest.approx(whole.column("lm loss")[3:], rel=1e-6), layout
            tensors, other_state = stored(root, 5)
            assert all(other_state[name] == state[name] for name in ("optimizer", "opt_param_scheduler"))
            assert tensors.keys() == expected.keys()
            for key, tensor in expected.items():
                assert (tensors[key] - tensor).abs().max() <= 1e-4 * tensor.abs().max(), (layout, key)


def test_precision_may_change_and_the_expert_bias_stays_exact(tiny, tmp_path):
    """With a rate of 0 the step after the load changes no weight."""
    half, full, back = (tmp_path / name for name in ("half", "full", "back"))
    common = tiny, HARDEST, "--train-iters 5 --moe-router-bias-update-rate 0.001"
    still = "--lr 0 --override-opt_param-scheduler --moe-router-bias-update-rate 0"
    pretrain_each(
        [
            (*common, "--bf16 --exit-interval 3 --save", half),
            (*common, still, "--exit-interval 4 --load", half, "--save", full),
            (*common, still, "--bf16 --load", full, "--save", back),
        ]
    )
    first, second, third = stored(half, 3)[0], stored(full, 4)[0], stored(back, 5)[0]
    for key in (key for key in first if not key.startswith("optimizer")):
        if key.endswith("expert_bias"):
            bias = first[key]
            assert bias.dtype == torch.float32 and not torch.equal(bias, bias.bfloat16().float())
            assert torch.equal(second[key], bias) and torch.equal(third[key], bias)
        else:
            master = f"optimizer.state.fp32_param.{key}"
            assert torch.equal(second[key], first[master]) and torch.equal(third[master], first[master])
            assert torch.equal(third[key], first[key])
