"""`--moe-router-class` in the trainer: every layout, the reports, resuming, mistakes, and the example."""

import json
import os
import runpy
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from megatron._tools import _replay
from megatron.core.transformer import TransformerConfig
from megatron.training._monitor.own_names import is_built_in
from support import rehearsal
from support.layouts import assert_same_as_one_process, miniature
from support.own_routers import Everything, flag
from support.ranks import launch
from support.reference import ROOT
from support.trainer import MOCK, MOE, TINY, pretrain_each

more = pytest.mark.more

RUN = f"{TINY} {MOCK} {MOE}"
MODEL = f"""--hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16 {MOE}
    --num-layers 2 --micro-batch-size 2 --global-batch-size 8 --init-method-std 0.2 {flag("Everything")}"""
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
ROUTER = "decoder.layers.0.mlp.router"


@pytest.mark.parametrize(
    ("world", "layout"),
    [
        (2, "--tensor-model-parallel-size 2"),
        pytest.param(2, f"--tensor-model-parallel-size 2 --sequence-parallel {RECOMPUTED}", marks=more),
        pytest.param(2, "--pipeline-model-parallel-size 2", marks=more),
        pytest.param(2, "--context-parallel-size 2 --calculate-per-token-loss", marks=more),
        pytest.param(2, "--expert-model-parallel-size 2 --use-distributed-optimizer", marks=more),
        pytest.param(
            8,
            """--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --context-parallel-size 2
            --expert-model-parallel-size 2 --reset-attention-mask --overlap-grad-reduce""",
            marks=more,
        ),
    ],
    ids=["tp", "tp-sp-recomputed", "pp", "cp-per-token", "ep", "all"],
)
def test_it_trains_the_same_model_as_on_one_process(world, layout):
    (recorded,) = assert_same_as_one_process(miniature(MODEL, f"--world-size {world}", layout))
    for name in ("purity_loss of layer 2", "load_balancing_loss of layer 2", f"gradient of {ROUTER}.gain"):
        assert recorded[f"step 3: {name}"].any()


def with_and_without_the_loss(flags):
    """The first step's record for two coefficients, and the router's input in each micro-batch."""
    inputs, gating, records = [], Everything.gating, []
    Everything.gating = lambda router, x: inputs.append(x.detach()) or gating(router, x)
    _replay.TRIALS = (_replay.Trial(torch.float64, 1, 1e-9, False),)
    for coefficient in (0.7, 0.0):
        Everything.coefficient = coefficient
        inputs.clear()
        records += _replay.record(flags)
    return records, inputs


@pytest.mark.parametrize("averaging", ["", pytest.param("--calculate-per-token-loss", marks=more)])
def test_the_added_loss_and_its_gradient_are_those_of_the_formula(averaging):
    flags, _ = miniature(MODEL, "--world-size 1 --num-layers 1", averaging)
    (((added, plain), inputs),) = launch(1, with_and_without_the_loss, flags)
    names = "weight", "bias", "inner.weight", "inner.bias", "mix.weight", "mix.bias", "gain"
    w = {name: torch.tensor(added[f"initial {ROUTER}.{name}"]).requires_grad_() for name in names}
    losses = []
    for x in inputs:
        x = x + (x @ w["inner.weight"].T + w["inner.bias"]).tanh()
        logits = (x @ w["weight"].T + w["bias"]).flatten(0, 1)
        scores = logits @ w["mix.weight"].T + w["mix.bias"] + w["gain"] * logits.roll(3, 0)
        probs = (scores + torch.tensor(added[f"initial {ROUTER}.offset"])).softmax(-1)
        losses.append(probs.square().sum(-1).mean())
    loss = torch.stack(losses).mean()
    assert len(losses) == 2
    assert added["step 1: purity_loss of layer 1"].item() == pytest.approx(loss.item(), rel=1e-12)
    (0.7 * loss).backward()
    for name, parameter in w.items():
        key = f"step 1: gradient of {ROUTER}.{name}"
        assert parameter.grad.abs().max() > 1e-5
        assert_close(torch.tensor(added[key] - plain[key]), parameter.grad, rtol=1e-9, atol=1e-13)


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@more
def test_every_report_has_both_losses_and_the_metric_and_a_resumed_run_goes_on_alike(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    own = RUN, flag("Everything"), "--bf16"
    reports = """--log-throughput --log-params-norm --log-num-zeros-in-grad --moe-per-layer-logging
        --log-timers-to-tensorboard --log-world-size-to-tensorboard --log-validation-ppl-to-tensorboard
        --timing-log-level 1 --eval-iters 1 --eval-interval 4 --split 8,1,1 --tensorboard-dir"""
    saved = "--save", tmp_path / "run", "--load", tmp_path / "run"
    whole, _, resumed = pretrain_each(
        [
            [*own, reports, tmp_path / "board", "--metrics-file", tmp_path / "whole.jsonl"],
            [*own, *saved, "--exit-interval 2 --split 8,1,1"],
            [*own, *saved, "--split 8,1,1"],
        ]
    )
    records, board = read(tmp_path / "whole.jsonl"), accumulator.EventAccumulator(str(tmp_path / "board"))
    names = {"load_balancing_loss", "purity_loss", "confidence"}
    for name in names:
        logged = pytest.approx(whole.column(name), rel=1e-6)
        assert [record[name] for record in records] == logged
        assert [sum(record["layers"][name].values()) / 2 for record in records] == logged
        assert [event.value for event in board.Reload().Scalars(name)] == logged
        assert resumed.column(name) == whole.column(name)[2:]
    fields = {*whole.steps[0], *records[0], *records[-1], *board.Tags()["scalars"]}
    assert {field for field in fields if not is_built_in(field)} == names


@more
def test_the_loss_scale_does_not_change_the_added_gradient():
    own = RUN, flag("Everything"), "--train-iters 1 --init-method-std 0.3"
    runs = pretrain_each([own, [*own, "--fp16 --loss-scale 256"]], prepare=make_the_added_loss_dominate)
    exact, scaled = (run.column("grad norm")[0] for run in runs)
    assert exact > 20 and scaled == pytest.approx(exact, rel=0.02)


def make_the_added_loss_dominate():
    Everything.coefficient = 100.0


@more
def test_names_that_only_some_stages_ranks_or_micro_batches_report():
    own = RUN, flag("Sparse"), "--train-iters 2"
    for run in pretrain_each([own, [*own, "--pipeline-model-parallel-size 2"]], ranks=2):
        assert run.column("first layer") == [7, 7]
        assert run.column("some samples") == [2, 6]


def test_mistakes_end_the_run_with_the_class_and_the_rule():
    colliding, later = pretrain_each([[RUN, flag("Colliding")], [RUN, flag("WrongLater")]], check=False)
    assert "error: Colliding gives add_loss or add_metric the name 'grad norm'" in colliding.output
    assert "error: WrongLater.choose returned an expert out of range" in later.output
    assert (len(colliding.steps), len(later.steps)) == (0, 2)


@more
def test_on_a_card_the_checks_cost_no_wait_and_a_later_mistake_is_named_on_all_ranks():
    run = RUN, "--bf16 --num-layers 1 --log-interval 4 --moe-kernel grouped_mm"
    run += tuple(f"--{name}-kernel torch" for name in ("router", "norm", "activation", "dropout", "loss"))
    wrong = *run, flag("WrongLater")
    commands = [[*run, flag("Everything"), "--external-cuda-graph"], wrong]
    commands.append([*wrong, "--no-check-for-nan-in-loss-and-grad"])
    sound, *failed = rehearsal.pretrain_each(commands, ranks=2, check=False, limits_waits=False)
    assert not sound.status, sound.output
    assert [[wait.file for wait in steps[-1]] for steps in sound.waits] == [["optimizer.py"]] * 2
    assert "no CUDA graph, as Everything is a router of your own" in sound.output
    for each in failed:
        assert each.output.count("WrongLater.choose returned an expert out of range") == 2, each.output


def test_the_examples_loss_is_minus_the_mutual_information_of_tokens_and_experts():
    path = ROOT / "examples/own_router.py"
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1, num_moe_experts=4)
    router = runpy.run_path(path)["ModuleFormer"](config)
    x = 100 * torch.randn(6, 2, 8, generator=torch.Generator().manual_seed(0))
    router(x)
    joint = router.gating(x).flatten(0, 1).softmax(-1) / 12
    information = (joint * (joint / (joint.sum(0) * joint.sum(1, keepdim=True))).log()).sum()
    assert_close(router.losses["mutual_information_loss"], -information)
    assert len(path.read_text().splitlines()) < 40


@more
def test_the_example_compares_both_routers_in_one_report(tmp_path):
    pytest.importorskip("matplotlib")
    command = [sys.executable, ROOT / "examples/own_router.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "runs/routers/report.html").read_text()
    for name, loss in (("top_k", "load_balancing_loss"), ("moduleformer", "mutual_information_loss")):
        records = read(tmp_path / f"runs/routers/{name}.jsonl")
        assert name in page and loss in records[-1]
        assert records[-1]["lm loss"] < 0.5 * records[0]["lm loss"]
