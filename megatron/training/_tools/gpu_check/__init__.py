"""`megatron gpu-check`: check and time every kernel on this GPU, and name the fastest correct back end."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean

import torch

from megatron.core._errors import UserError
from megatron.core._kernels.backends import BACKENDS
from megatron.core._options import Config, option
from megatron.training._command_line import parse
from megatron.training._tools.gpu_check import correctness, speed, steps
from megatron.training._tools.gpu_check.runner import Record, Runner, Setup


@dataclass
class GpuCheckConfig(Config):
    """GPU check."""

    device: str = option(
        "cuda", "cpu runs every stage at toy size, with Triton's interpreter.", choices=("cuda", "cpu")
    )
    backends: list[str] | None = option(None, "Check only these back ends.", choices=BACKENDS[1:])
    minutes: float = option(9.5, "The time for everything. One task may take a third of it.", above=0)
    output: str = option("gpu_check.json", "The results go here as they come.")


def main(argv: Sequence[str]) -> None:
    purpose = "Check and time every kernel on one GPU. The exit status is 1 if anything failed."
    flags = parse(argv, [GpuCheckConfig], "megatron gpu-check", purpose)
    os.environ.update(TRITON_INTERPRET=str(int(flags.device == "cpu")), KINETO_LOG_LEVEL="6")
    if flags.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        raise UserError("torch finds no GPU here; --device cpu runs every stage at toy size.")
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])
    runner = Runner(Path(flags.output), 60 * flags.minutes)
    with tempfile.TemporaryDirectory() as folder:
        fastest = _stages(runner, Setup(torch.device(flags.device), flags.backends or BACKENDS[1:], folder))
    failures = sum(record.get("ok") is False for record in runner.records)
    print(f"\n{failures} of {len(runner.records)} lines failed; all are in {flags.output}.")
    if flags.device == "cpu":
        print("These were toy sizes on a CPU. The times say nothing about a GPU.")
    choice = f"--moe-kernel {fastest}" if fastest else "none was both right and timed"
    print(f"fastest correct back end: {choice}")
    if failures or not fastest:
        sys.exit(1)


def _stages(runner: Runner, setup: Setup) -> str | None:
    """Each stage gets the back ends that have failed nothing so far."""

    def remaining() -> Setup:
        out = {r.get("backend") for r in runner.records if r.get("ok") is False or "unsuitable" in r}
        return replace(setup, backends=[name for name in setup.backends if name not in out])

    runner.stage("machine", setup, [(speed.machine, {}), (correctness.grouped_mm, {})])
    for name, task, together in (
        ("kernels", correctness.experts, True),
        ("over 2^31 elements", correctness.large, False),
        ("memcheck", correctness.memcheck, True),
        ("layer", correctness.layer, True),
    ):
        runner.stage(name, setup, [(task, {"backend": b}) for b in remaining().backends], together)
    for name, work, together in (("compiling", speed.prepare, True), ("speed", speed.layer, False)):
        runner.stage(name, remaining(), [(work, {"shape": shape}) for shape in speed.shapes(setup)], together)
    runner.stage("steps", setup, steps.tasks(_fastest(runner.records, remaining().backends)))
    runner.stage("tiles", setup, [(speed.tiles, {})])
    return _fastest(runner.records, remaining().backends)


def _fastest(records: Sequence[Record], correct: Sequence[str]) -> str | None:
    """By the geometric mean of the gains over the eager baseline."""
    gains = {b: [r["gain"] for r in records if r.get("backend") == b and "gain" in r] for b in correct}
    most = max(map(len, gains.values()), default=0)
    means = {backend: geometric_mean(each) for backend, each in gains.items() if each and len(each) == most}
    return max(means, key=means.__getitem__, default=None)
