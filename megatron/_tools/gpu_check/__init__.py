"""`megatron gpu-check`: train, check and time on this GPU, with the most valuable things first."""

import multiprocessing
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import torch

from megatron._tools.gpu_check import correctness, speed, steps
from megatron._tools.gpu_check.runner import Record, Runner, Setup, Task
from megatron.core._base.errors import UserError
from megatron.core._base.options import Config, tool_option
from megatron.core._kernels.backends import BACKENDS
from megatron.training._flags.command_line import parse

_Work = Callable[..., Iterator[Record]]
_Pair = tuple[str, str]
"""An operation and one of its back ends."""
_AT_ONCE = 4
_MAIN_JOB: dict[str, _Work] = {
    "machine": speed.machine,
    "cold start": steps.choice,
    "warm start": steps.main_job,
}
_LOSSES: dict[str, _Work] = {"against torch": steps.against_torch, "resumed": steps.resumed}


@dataclass
class GpuCheckConfig(Config):
    """GPU check."""

    device: str = tool_option(
        "cuda", "cpu runs every stage at toy size, with Triton's interpreter.", choices=("cuda", "cpu")
    )
    backends: list[str] | None = tool_option(
        None, "Check only these back ends of the experts.", choices=BACKENDS[1:]
    )
    minutes: float = tool_option(
        9.5, "The time for everything. A task that is silent for a third has hung.", above=0
    )
    output: str = tool_option("gpu_check.json", "The results go here as they come.")


def main(argv: Sequence[str]) -> None:
    purpose = "Train on one GPU, then check and time every kernel. The exit status is 1 if anything failed."
    flags = parse(argv, [GpuCheckConfig], "megatron gpu-check", purpose)
    toy = flags.device == "cpu"
    os.environ.update(TRITON_INTERPRET=str(int(toy)), KINETO_LOG_LEVEL="6")
    if toy:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        raise UserError("torch finds no GPU here; --device cpu runs every stage at toy size.")
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])
    patience = 60 * flags.minutes / 3
    # The main job has to outlast a kernel that hangs in its proof.
    os.environ.setdefault("MEGATRON_PROOF_SECONDS", str(patience / 2))
    runner = Runner(Path(flags.output), 60 * flags.minutes, patience)
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(torch.device(flags.device), flags.backends or BACKENDS[1:], folder, toy)
        _train(runner, setup)
        pairs = correctness.back_ends(setup)
        _check_kernels(runner, setup, pairs)
        fastest = _time_and_tune(runner, setup, pairs)
        _on_each(runner, setup, "memcheck", correctness.memcheck, _without_torch(pairs), _AT_ONCE)
    _conclude(runner.records, flags, fastest)


def _train(runner: Runner, setup: Setup) -> None:
    runner.stage("main job", setup, _named(_MAIN_JOB))
    runner.stage("Hugging Face", setup, _named({"whole steps": steps.hugging_face}))
    runner.stage("losses", setup, _named(_LOSSES))
    runner.stage("CUDA graph", setup, _named({"the main job": steps.in_a_graph}))


def _check_kernels(runner: Runner, setup: Setup, pairs: Sequence[_Pair]) -> None:
    _on_each(runner, setup, "kernels", correctness.trials, pairs, _AT_ONCE)
    _on_each(runner, setup, "over 2^31 elements", correctness.large, _of_experts(pairs))
    _on_each(runner, setup, "replays", correctness.replay, _without_torch(pairs), _AT_ONCE)


def _time_and_tune(runner: Runner, setup: Setup, pairs: Sequence[_Pair]) -> str | None:
    """Time the back ends of the experts, try other tiles, and return the fastest back end."""
    experts = _of_experts(pairs)
    _on_each(runner, setup, "compiling", speed.prepare, experts, _AT_ONCE)
    runner.stage("ceilings", setup, [(speed.ceilings, {})])
    _on_each(runner, setup, "speed", speed.layers, experts)
    fastest = _fastest(runner.records, [backend for _, backend in _sound(runner.records, experts)])
    tuning: list[Task] = []
    if fastest and fastest != _chosen(runner.records).get(correctness.EXPERTS):
        tuning.append((steps.main_job, {"case": "the main job", "backend": fastest}))
    runner.stage("tuning", setup, [*tuning, (speed.tiles, {})])
    return fastest


def _conclude(records: Sequence[Record], flags: Namespace, fastest: str | None) -> None:
    failures = sum(record.get("ok") is False for record in records)
    print(f"\n{failures} of {len(records)} lines failed; all are in {flags.output}.")
    if flags.device == "cpu":
        print("These were toy sizes on a CPU. The times say nothing about a GPU.")
    has_trained = any(record["stage"] == "main job" and record.get("ok") for record in records)
    if not has_trained:
        print("The main job did not finish.")
    if chosen := _chosen(records):
        print("auto takes " + "; ".join(f"{operation}: {name}" for operation, name in chosen.items()))
    choice = f"--moe-kernel {fastest}" if fastest else "none was both right and timed"
    print(f"fastest correct back end: {choice}")
    if failures or not has_trained:
        sys.exit(1)


def _on_each(
    runner: Runner, setup: Setup, stage: str, work: _Work, pairs: Sequence[_Pair], at_once: int = 1
) -> None:
    """Run `work` in a process for each back end that is still sound, first those that `auto` took."""
    chosen = _chosen(runner.records).items()
    in_order = sorted(_sound(runner.records, pairs), key=lambda pair: pair not in chosen)
    tasks: list[Task] = [(work, {"operation": operation, "backend": name}) for operation, name in in_order]
    runner.stage(stage, setup, tasks, at_once)


def _of_experts(pairs: Sequence[_Pair]) -> list[_Pair]:
    return [(operation, name) for operation, name in pairs if operation == correctness.EXPERTS]


def _without_torch(pairs: Sequence[_Pair]) -> list[_Pair]:
    return [(operation, name) for operation, name in pairs if name != "torch"]


def _named(works: dict[str, _Work]) -> list[Task]:
    return [(work, {"case": case}) for case, work in works.items()]


def _chosen(records: Sequence[Record]) -> dict[str, str]:
    """Return what `auto` took for each operation of the main job."""
    return {record["operation"]: record["backend"] for record in records if "chosen" in record}


def _sound(records: Sequence[Record], pairs: Sequence[_Pair]) -> list[_Pair]:
    """List the operations' back ends that suit this machine and have failed nothing so far."""
    blamed = [record for record in records if record.get("ok") is False or "unsuitable" in record]
    out = {(record.get("operation"), record.get("backend")) for record in blamed}
    return [pair for pair in pairs if pair not in out]


def _fastest(records: Sequence[Record], correct: Sequence[str]) -> str | None:
    """Name the fastest back end, by the geometric mean of its gains over the eager baseline."""
    timed = [record for record in records if "gain" in record]
    gains = {name: [record["gain"] for record in timed if record.get("backend") == name] for name in correct}
    most = max(map(len, gains.values()), default=0)
    means = {backend: geometric_mean(each) for backend, each in gains.items() if each and len(each) == most}
    return max(means, key=means.__getitem__, default=None)
