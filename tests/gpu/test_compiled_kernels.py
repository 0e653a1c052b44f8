"""Every Triton kernel compiles for Ampere and Hopper, into code that can be fast."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.reference import ROOT

pytest.importorskip("triton")

GEMMS = {"_product", "_weight_grad", "_up", "_down_grad"}
# The instruction of the tensor cores, and the most shared memory: for sm_80's tiles, that of sm_86.
TARGETS = {80: ("HMMA", 99 << 10), 90: ("HGMMA", 227 << 10)}


def compiled(sm, *words):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(sm), *words]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def launched_in_the_source():
    source = "".join(path.read_text() for path in (ROOT / "megatron/core/_kernels/_triton").glob("*.py"))
    return set(re.findall(r"(\w+)\[(?:grid|\(.*\))\]\(", source))


@pytest.mark.timeout(1260)
@pytest.mark.parametrize(
    "words",
    [pytest.param([], marks=pytest.mark.more), pytest.param(["all"], marks=pytest.mark.slow)],
    ids=["Qwen3", "all"],
)
def test_machine_code(words):
    with ThreadPoolExecutor() as pool:
        by_target = list(pool.map(lambda sm: compiled(sm, *words), TARGETS))
    for kernels, (tensor_cores, shared_memory) in zip(by_target, TARGETS.values(), strict=True):
        assert {kernel["name"] for kernel in kernels} == launched_in_the_source()
        for kernel in kernels:
            assert kernel["stack"] <= 64 and kernel["shared"] <= shared_memory, kernel
            if kernel["name"] in GEMMS and kernel["dtype"] != "torch.float32":
                assert {tensor_cores, "LDGSTS"} <= set(kernel["instructions"]), kernel
