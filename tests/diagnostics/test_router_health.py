"""Router health in the log and the metrics."""

import gc
import math
from functools import wraps

import numpy as np
import pytest
import torch
from staging import before, lines, records

from megatron.core.transformer.moe._experts import RoutedExperts
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from megatron.training import _loop, get_args
from megatron.training._monitor import slow_steps
from megatron.training._monitor.routers import CollapseWatch, collapse, health
from support.trainer import MOCK, MOE, TINY, pretrain, pretrain_each

FIELDS = ["max over mean load", "idle experts", "dropped share", "load entropy", "rank imbalance"]
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


def test_the_figures_of_a_layer():
    found = health(np.array([[2, 6, 2, 0, 0], [0, 5, 5, 5, 5]]), expert_ranks=2)
    entropy = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25)) / math.log(4)
    assert list(found) == FIELDS
    assert np.allclose([*found.values()], [[3, 1], [2, 0], [0.2, 0], [entropy, 1], [2, 1]])


def test_collapse_is_starved_experts_or_one_for_all_tokens_and_needs_enough_tokens():
    assert collapse(np.array([500, 499, 1, 0, 0, 0, 0, 0]), 2) == "6 of 8 experts get almost no tokens"
    assert collapse(np.array([100] * 7 + [700]), 2) == "expert 7 is chosen by almost every token"
    assert collapse(np.array([300, 200, 150, 100, 50, 20, 0, 0]), 2) is None
    assert collapse(np.array([4, 4, 0, 0, 0, 0, 0, 0]), 2) is None


def test_a_lasting_collapse_is_reported_once_and_a_new_one_again():
    watch, even, collapsed = CollapseWatch(1), np.array([[0, 9, 9, 9, 9]]), np.array([[0, 36, 0, 0, 0]])
    steps = [even] * 10 + [collapsed] * 30 + [even] * 10 + [collapsed] * 10
    assert [n for n, counts in enumerate(steps, 1) if watch.add(n, counts, is_last=False)] == [20, 60]


def print_what_the_experts_get():
    def note(experts, tokens, routing, _):
        if experts.training:
            print("got", get_args().iteration, *routing.experts.flatten().tolist())

    before(RoutedExperts, "forward", note)


def test_counts_are_those_that_reach_the_experts_whatever_the_layout_or_recomputation(tiny_moe, tmp_path):
    def flags(name, more=""):
        dropping = "--moe-expert-capacity-factor 1 --train-iters 2 --lr 0 --eval-iters 1 --eval-interval 1"
        return tiny_moe, dropping, more, "--metrics-file", tmp_path / name

    run = pretrain(*flags("one"), prepare=print_what_the_experts_get)
    choices = [[int(word) for word in line.split()[2:]] for line in lines(run, "got 1 ")]
    counts = [np.bincount(np.concatenate(choices[layer::2]) + 1, minlength=5) for layer in (0, 1)]
    expected = records(tmp_path / "one")[1]
    assert expected["expert load"] == {str(layer): row[1:].tolist() for layer, row in enumerate(counts)}
    assert 0 < expected["dropped share"] == max(row[0] for row in counts) / 128
    layouts = {
        "ep": f"--expert-model-parallel-size 2 {RECOMPUTE}",
        "tp": "--tensor-model-parallel-size 2",
        "pp": "--pipeline-model-parallel-size 2 --recompute-granularity selective --recompute-modules moe",
        "cp": "--context-parallel-size 2",
    }
    others = pretrain_each([flags(*layout) for layout in layouts.items()], ranks=2)
    for name, other in zip(layouts, others, strict=True):
        assert records(tmp_path / name)[1]["expert load"] == expected["expert load"], name
        assert [other.column(field) for field in FIELDS[:4]] == [run.column(field) for field in FIELDS[:4]]


def test_our_fields_follow_megatrons_and_a_dense_model_has_none(tiny_moe):
    sinkhorn = tiny_moe, "--moe-router-load-balancing-type sinkhorn --moe-aux-loss-coeff 0 --train-iters 10"
    dense = [tiny_moe.replace("--num-experts 4 --moe-aux-loss-coeff 0.01", "")]
    with_experts, without = pretrain_each([sinkhorn, dense])
    names = list(with_experts.steps[-1])
    ours = names[names.index("number of nan iterations") + 1 :]
    assert ours == ["MFU (%)", *FIELDS, "sinkhorn_rounds", "sinkhorn_residual"]
    assert list(without.steps[-1])[-1] == "MFU (%)" and "collapse" not in with_experts.output


def send_all_to_rank_0_and_count_tensors():
    def count(*_):
        if get_args().iteration in (5, get_args().train_iters - 5):
            gc.unfreeze()
            tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.is_floating_point()]
            print("live", len(tensors))

    slow_steps.HISTORY = 5  # So that this bounded record of timings is full at the first count.
    gating = TopKRouter.gating
    TopKRouter.gating = lambda router, hidden: gating(router, hidden) + torch.tensor([50.0, 50, 0, 0])
    before(_loop.Trainer, "train_step", count)


@pytest.mark.parametrize("steps", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_all_tokens_on_one_rank_are_logged_and_warned_of_and_nothing_piles_up(tiny_moe, tmp_path, steps):
    flags = (
        f"--expert-model-parallel-size 2 --train-iters {steps} --log-interval 5 --manual-gc --metrics-file"
    )
    run = pretrain(tiny_moe, flags, tmp_path / "m", ranks=2, prepare=send_all_to_rank_0_and_count_tensors)
    assert [run.steps[-1][name] for name in FIELDS] == [2, 2, 0, 0.5, 2]
    last = records(tmp_path / "m")[-1]
    assert last["rank load"] == {"0": [128, 0], "1": [128, 0]}
    assert last["layers"]["idle experts"] == {"0": 2, "1": 2}
    [warning] = lines(run, "warning: router collapse in steps 1 to 10")
    assert "layer 1 (2 of 4 experts get almost no tokens)" in warning
    live = [int(line.split()[1]) for line in lines(run, "live")]
    assert len(live) == 4  # Early and late, on each rank.
    # The loader may be a few batches further ahead. One tensor kept for each step would be ten more.
    assert all(late < early + 8 for early, late in zip(live[::2], live[1::2], strict=True)), live


def watch_routing():
    build = MoELayer.__init__

    @wraps(build)
    def build_and_watch(layer, *arguments, **keywords):
        build(layer, *arguments, **keywords)
        layer.on_routing = lambda routing, padding: print("seen", list(routing.experts.shape))

    MoELayer.__init__ = build_and_watch


def test_a_users_observer_runs_beside_the_trainers():
    run = pretrain(TINY, MOE, MOCK, "--train-iters 1", prepare=watch_routing)
    assert run.output.count("seen [32, 2]") == 4 and run.steps[-1]["max over mean load"] > 1
