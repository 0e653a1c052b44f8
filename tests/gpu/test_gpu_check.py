"""`tools/gpu_check.py` at toy size, and how it copes with kernels that fail."""

import copy
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from megatron._tools import gpu_check
from megatron._tools.gpu_check import correctness, speed
from megatron._tools.gpu_check.runner import Runner, Setup
from megatron.core._kernels._proof import experts
from megatron.core._kernels.backends import load_backend
from support import ranks  # noqa: F401  Its fork server has torch loaded.
from support.reference import ROOT

STAGES = [
    "main job",
    "Hugging Face",
    "losses",
    "CUDA graph",
    "kernels",
    "over 2^31 elements",
    "compiling",
    "ceilings",
    "speed",
    "tuning",
    "memcheck",
]
"""That run on a CPU."""
TOY, TRIALS = Setup(torch.device("cpu"), [], "", toy=True), correctness.trials
OPERATIONS = {
    "experts",
    "router",
    "dispatch",
    "attention",
    "Sinkhorn",
    "activation",
    "norms",
    "RoPE",
    "dropout",
    "loss",
}


@pytest.mark.timeout(660)
@pytest.mark.parametrize(
    "backends",
    [
        pytest.param(["--backends", "triton_grouped_mm", "cuda"], marks=pytest.mark.more),
        pytest.param([], marks=pytest.mark.slow),
    ],
    ids=["one back end", "all"],
)
def test_every_stage_runs_on_a_cpu(backends, tmp_path):
    pytest.importorskip("triton")
    pytest.importorskip("transformers")
    command = [sys.executable, ROOT / "tools/gpu_check.py", "--device", "cpu", *backends]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    records = json.loads((tmp_path / "gpu_check.json").read_text())
    assert list(dict.fromkeys(r["stage"] for r in records if "skipped" not in r)) == STAGES
    assert "Hopper" in next(r["unsuitable"] for r in records if r.get("backend") == "cuda")
    passed = [r for r in records if r.get("ok")]
    assert {r.get("case") for r in passed} >= {"warm start", "against torch", "resumed", "skewed"}
    assert {r["operation"] for r in passed if r["stage"] == "kernels"} >= OPERATIONS
    assert done.stdout.splitlines()[-1].startswith("fastest correct back end: --moe-kernel ")


def fail(setup):
    yield {"ok": True}
    yield {"ok": 1 / 0}


def fill(setup):
    raise torch.OutOfMemoryError


def read_the_file_and_hang(setup, path):
    yield {"seen": len(json.loads(Path(path).read_text()))}
    time.sleep(600)


def test_results_are_on_disk_as_they_come_and_the_time_is_kept(tmp_path):
    path = tmp_path / "out.json"
    runner = Runner(path, seconds=600, patience=600)
    runner.stage("first", TOY, [(fail, {}), (fill, {})])
    add = runner.add

    def add_and_run_out_of_time(stage, record):
        add(stage, record)
        runner._deadline = 0

    runner.add = add_and_run_out_of_time
    runner.stage("second", TOY, [(read_the_file_and_hang, {"path": str(path)}), (fail, {})])
    passed, failed, too_large, seen, cut_short, never_begun = json.loads(path.read_text())
    assert passed["ok"]
    assert failed["problem"].startswith("ZeroDivisionError")
    assert "memory" in too_large["skipped"]
    assert seen["seen"] == 3
    assert cut_short["skipped"] == never_begun["skipped"] == "the time is up; --minutes gives more"


def planted_trials(setup, operation, backend):
    """Three back ends get a fault of their own. Each process has its own copy of the patch."""
    forward = load_backend("torch").forward

    def faulty(*arguments):
        if backend == "triton":
            os.kill(os.getpid(), signal.SIGKILL)
        if backend == "triton_fused":
            time.sleep(600)
        output, saved = forward(*arguments)
        return output * 1.05, saved

    if backend != "cpp":
        stand_in = copy.copy(load_backend("torch"))
        object.__setattr__(stand_in, "forward", faulty)
        experts.load_backend = lambda name: stand_in
    yield from TRIALS(setup, operation, backend)


@pytest.mark.more
def test_a_crash_a_hang_or_a_wrong_result_blames_only_its_own_back_end(tmp_path, monkeypatch):
    monkeypatch.setattr(correctness, "trials", planted_trials)
    runner = Runner(tmp_path / "out.json", seconds=280, patience=30)
    names = "triton", "triton_fused", "grouped_mm", "cpp"
    gpu_check._check_kernels(runner, TOY, [("experts", name) for name in names])
    problems = {r["backend"]: r["problem"] for r in runner.records if r.get("ok") is False}
    assert problems.keys() == {"triton", "triton_fused", "grouped_mm"}
    assert "status -9" in problems["triton"]
    assert "hung" in problems["triton_fused"]
    assert "output is off by 0.05" in problems["grouped_mm"]
    later = [r for r in runner.records if r["stage"] == "over 2^31 elements"]
    assert [(r["backend"], r["ok"]) for r in later] == [("cpp", True)]


def test_the_winner_is_correct_and_was_timed_on_every_shape():
    gains = {"wrong": [9, 9], "partly timed": [8], "uneven": [3, 0.5], "steady": [1.3, 1.3]}
    records = [{"backend": name, "gain": gain} for name, each in gains.items() for gain in each]
    assert gpu_check._fastest(records, ["partly timed", "uneven", "steady", "untimed"]) == "steady"
    assert gpu_check._fastest(records, []) is None


@pytest.mark.parametrize(("topk", "grouped"), [(2, False), (1, True)])
def test_the_eager_baseline_does_the_same_work(topk, grouped):
    results = []
    for backend in ("eager", "torch"):
        layer = speed._Layer(speed.Shape(40, 16, 24, 4, topk, grouped=grouped), 1.0, torch.device("cpu"))
        results.append([layer.step(backend)["output"], *(weight.main_grad for weight in layer.weights)])
    for got, want in zip(*results, strict=True):
        assert_close(got, want, rtol=0, atol=0.02 * want.abs().max().item())
