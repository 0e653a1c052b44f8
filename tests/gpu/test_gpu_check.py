"""`tools/gpu_check.py` at toy size, and how it copes with kernels that fail."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch
from torch.testing import assert_close

from megatron.training._tools import gpu_check
from megatron.training._tools.gpu_check import speed
from megatron.training._tools.gpu_check.runner import Setup
from support import ranks  # noqa: F401  Its fork server has torch loaded.
from support.shared import ROOT

STAGES = [
    "machine",
    "kernels",
    "over 2^31 elements",
    "memcheck",
    "layer",
    "compiling",
    "speed",
    "steps",
    "tiles",
]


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
    command = [sys.executable, ROOT / "tools/gpu_check.py", "--device", "cpu", *backends]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    records = json.loads((tmp_path / "gpu_check.json").read_text())
    assert list(dict.fromkeys(r["stage"] for r in records if "skipped" not in r)) == STAGES
    assert "Hopper" in next(r["unsuitable"] for r in records if r.get("backend") == "cuda")
    assert {r.get("case") for r in records if r.get("ok")} >= {"ragged", "RoPE", "skewed", "resumed"}
    assert done.stdout.splitlines()[-1].startswith("fastest correct back end: --moe-kernel ")


def crash(setup):
    yield {"ok": True}
    os.kill(os.getpid(), 9)


def fail(setup):
    yield {"ok": 1 / 0}


def hang(setup):
    yield {"ok": time.sleep(600)}


def fill(setup):
    raise torch.OutOfMemoryError


def test_a_crash_or_a_hang_costs_one_task(tmp_path):
    runner, setup = gpu_check.Runner(tmp_path / "out.json", 300), Setup(torch.device("cpu"), [], "")
    runner.stage("first", setup, [(crash, {}), (fail, {}), (fill, {})])
    runner._seconds = 1
    runner.stage("second", setup, [(hang, {})])
    records = json.loads((tmp_path / "out.json").read_text())
    assert [r.get("ok") for r in records] == [True, False, False, None, False]
    for record, words in zip(records[1:], ["status -9", "ZeroDivisionError", "memory", "hung"], strict=True):
        assert words in record.get("problem", record.get("skipped"))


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
