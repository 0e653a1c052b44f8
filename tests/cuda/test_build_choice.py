"""When an install builds the CUDA extension, and what it asks pip to download for that."""

import json
import subprocess
import sys

import pytest

from support.reference import ROOT

# One interpreter runs setup.py for every case, as pip would in an environment without NVIDIA's wheels.
SCRIPT = """
import json, os, runpy, sys
import pybind11.setup_helpers, setuptools, setuptools.build_meta, setuptools.command.build_ext
sys.path[:] = [entry for entry in sys.path if "-packages" not in entry]

def report(ext_modules, setup_requires, **_):
    cuda = [("optional" if e.optional else "required") for e in ext_modules if "cuda" in e.name]
    print(json.dumps([cuda, setup_requires]))

setuptools.setup = report
for path, asked in json.loads(sys.argv[1]):
    os.environ.update(PATH=path, MEGATRON_BUILD_CUDA=asked)
    try:
        runpy.run_path("setup.py")
    except SystemExit as stop:
        print(json.dumps([[str(stop)], []]))
"""
GPU, NO_GPU, NVCC = ("nvidia-smi", "GPU 0: H100"), ("nvidia-smi", "No devices were found"), ("nvcc", "")
CASES = [
    ([], "", [], []),
    ([NVCC], "", [], []),
    ([GPU], "", [], []),
    ([NO_GPU, NVCC], "", [], []),
    ([GPU, NVCC], "", ["optional"], ["cutlass"]),
    ([GPU, NVCC], "0", [], []),
    ([NVCC], "1", ["required"], ["cutlass"]),
    ([], "1", ["required"], ["nvcc", "cutlass"]),
    ([], "yes", ["MEGATRON_BUILD_CUDA must be 0 or 1, not 'yes'."], []),
]


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA builds are for Linux")
def test_only_a_request_or_a_gpu_with_nvcc_builds_and_downloads(tmp_path):
    machines = []
    for number, (programs, asked, _, _) in enumerate(CASES):
        (folder := tmp_path / str(number)).mkdir()
        for name, output in programs:
            (folder / name).write_text(f"#!/bin/sh\necho '{output}'\n")
            (folder / name).chmod(0o755)
        machines.append((str(folder), asked))
    command = [sys.executable, "-c", SCRIPT, json.dumps(machines)]
    lines = subprocess.check_output(command, cwd=ROOT, text=True, timeout=60).splitlines()
    for line, case in zip(lines, CASES, strict=True):
        lists = [(ROOT / f"csrc/cuda/requirements-{name}.txt").read_text() for name in case[3]]
        assert json.loads(line) == [case[2], "".join(lists).split()], case
