"""`benchmarks/gpu_budget.py`: that it counts rightly, and that a layer stays within its budget."""

import json
import subprocess
import sys

import pytest
import torch

from support.reference import ROOT

pytest.importorskip("triton")

TOKENS = 4096
# Of one layer, the weights that a token meets: attention, the router and its experts.
ACTIVE_WEIGHTS = {
    "mixtral": 4096 * 128 * (32 + 8) * 2 + 4096 * 8 + 2 * 3 * 4096 * 14336,
    "qwen3": 2048 * 128 * (32 + 4) * 2 + 2048 * 128 + 8 * 3 * 2048 * 768,
}


@pytest.fixture(scope="module")
def figures():
    command = [sys.executable, "-m", "benchmarks.gpu_budget", "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("model", ACTIVE_WEIGHTS)
def test_every_back_end_is_charged_for_all_its_products(figures, model):
    for setup in figures[model].values():
        for layer in (setup["layer"], setup["layer with EP"]):
            assert layer["GEMM TFLOP"] == pytest.approx(6 * TOKENS * ACTIVE_WEIGHTS[model] / 1e12)


@pytest.mark.parametrize("model", ACTIVE_WEIGHTS)
def test_documents_cost_a_layer_nothing_more(figures, model):
    for setup in figures[model].values():
        assert setup["layer with documents"] == setup["layer"]


@pytest.mark.parametrize("setup", ["triton", "cuda"])
@pytest.mark.parametrize(("model", "gigabytes", "rate"), [("mixtral", 4.5, 435), ("qwen3", 3.0, 220)])
def test_the_default_kernels_keep_within_the_budget(figures, setup, model, gigabytes, rate):
    counted = figures[model][setup]
    alone, spread = counted["layer"], counted["layer with EP"]
    assert alone["operations"] <= 90
    assert alone["non-GEMM GB"] <= gigabytes
    assert (alone["all-to-alls"], alone["host reads"]) == (0, 0)
    assert spread["operations"] <= alone["operations"] + 20
    assert (spread["all-to-alls"], spread["host reads"]) == (5, 1)
    assert counted["modelled TFLOP/s"] >= rate


def test_operations_and_bytes_are_those_counted_by_hand(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks._operations import Experts, Recorder

    with torch.device("meta"):
        x, row, ids = torch.empty(100, 64).bfloat16(), torch.empty(64), torch.empty(10).long()
    with Recorder(Experts(1, 1, ()), torch.Tensor.cpu) as recorder:
        copy = torch.empty_like(x.T).copy_(x.T)
        x + row.expand(100, 64)
        x.index_select(0, ids)
        copy @ x
        x[:, :63].contiguous().T @ x
    assert [(each.name, each.engine, each.bytes, each.flops) for each in recorder.operations] == [
        ("copy_", "torch", 2 * 12800, 0),
        ("add", "torch", 12800 + 256 + 25600, 0),
        ("index_select", "torch", 80 + 2 * 1280, 0),
        ("mm", "cuBLAS", 2 * 12800 + 8192, 2 * 64 * 100 * 64),
        ("clone", "torch", 2 * 12600, 0),
        ("mm", "cuBLAS misaligned", 12600 + 12800 + 8064, 2 * 63 * 100 * 64),
    ]
