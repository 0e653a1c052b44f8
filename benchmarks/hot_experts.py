"""Replicas of hot experts under skewed routing: the busiest of 8 ranks, and whole steps at EP=2.

Both run the real trainer on one-thread ranks, and read its metrics file.
"""

import contextlib
import io
import multiprocessing
import os
import tempfile
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.cli import main as megatron
from megatron.core.transformer.moe.router import TopKRouter
from megatron.training._monitor import metrics_file

SKEW = "--moe-router-class benchmarks.hot_experts:Skewed --moe-router-force-load-balancing"
"""The second flag makes the logits random, so training does not change the skew."""
_COMMON = f"""{SKEW} --num-experts 16 --moe-router-topk 2 --moe-router-load-balancing-type none
    --moe-token-dispatcher-type alltoall --num-layers 2 --num-attention-heads 4 --swiglu --disable-bias-linear
    --hidden-dropout 0 --attention-dropout 0 --seq-length 256 --max-position-embeddings 256 --lr 1e-4
    --mock-data --tokenizer-type NullTokenizer --vocab-size 255 --eval-iters 0"""
_ON_EIGHT = """--expert-model-parallel-size 8 --hidden-size 32 --ffn-hidden-size 32 --micro-batch-size 4
    --global-batch-size 32 --train-iters 4"""
_ON_TWO = """--expert-model-parallel-size 2 --hidden-size 256 --ffn-hidden-size 1024 --micro-batch-size 4
    --global-batch-size 16 --train-iters 5"""
_WARM_UP_STEPS = 2
_ROUNDS = 2
_TIMEOUT = timedelta(minutes=5)


class Skewed(TopKRouter):
    """Expert e is as popular as the e-th word of a language, more or less."""

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        places = torch.arange(1, self.num_experts + 1, device=logits.device)
        return super().choose(logits - 0.7 * places.log())


def measure() -> dict[str, float]:
    """Give the busiest of 8 ranks over the mean, with one slot a rank, in the worst layer and step."""
    ((_, *steps),) = _train(8, [f"{_ON_EIGHT} --moe-num-replica-experts 1"])
    return {
        "before": max(step["rank imbalance"] for step in steps),
        "after": max(step["rank imbalance with replicas"] for step in steps),
    }


def step_seconds() -> dict[str, float]:
    """Give the median step at EP=2, without and with two slots a rank. The runs take turns."""
    runs = _train(2, [_ON_TWO, f"{_ON_TWO} --moe-num-replica-experts 2"] * _ROUNDS)
    return {
        name: median(step["seconds"] for run in runs[turn::2] for step in run[_WARM_UP_STEPS:])
        for turn, name in enumerate(("plain", "replicas"))
    }


def _train(ranks: int, commands: Sequence[str]) -> list[list[dict[str, Any]]]:
    """Return each command's steps. Forked ranks start far sooner than torchrun's."""
    multiprocessing.set_forkserver_preload(["torch._dynamo", "megatron.training._pretrain"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.multiprocessing.start_processes(
            _rank, (ranks, commands, folder), ranks, start_method="forkserver"
        )
        files = (folder / f"{number}.jsonl" for number in range(len(commands)))
        return [[step for _, step in metrics_file.read(file)] for file in files]


def _rank(rank: int, ranks: int, commands: Sequence[str], folder: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), CUDA_VISIBLE_DEVICES="")
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", _TIMEOUT, ranks, rank)
    for number, command in enumerate(commands):
        flags = [*_COMMON.split(), *command.split(), "--metrics-file", f"{folder}/{number}.jsonl"]
        with contextlib.redirect_stdout(io.StringIO()):
            megatron(["pretrain", *flags])
    dist.destroy_process_group()


def main() -> None:
    load, seconds = measure(), step_seconds()
    print(f"busiest of 8 ranks: {load['before']:.2f} times the mean, {load['after']:.2f} with replicas")
    plain, copied = seconds["plain"], seconds["replicas"]
    print(f"a step at EP=2: {plain:.3f} s, {copied:.3f} s with replicas: {plain / copied:.2f} times as fast")


if __name__ == "__main__":
    main()
