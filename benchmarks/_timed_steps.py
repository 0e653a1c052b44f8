"""The two ranks that time whole steps for `benchmarks.slow_link`, in its network namespace."""

import gc
import json
import os
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from benchmarks import _link, hot_experts
from megatron._tools import plan as plan_tool
from megatron.core._kernels.activation import Activation
from megatron.core._kernels.experts import ExpertWeights, routed_experts
from megatron.core.transformer.moe._routing import Routing
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.training import _gpt, global_vars, initialize, training
from megatron.training._data.splitting import Split
from megatron.training._flags import validation
from megatron.training._plan import traffic
from megatron.training._plan.model import Model
from megatron.training._plan.plan import Plan

EXPERTS = 16
RANKS, SEQUENCE, HIDDEN, EXPERT_WIDTH, VOCABULARY = 2, 512, 256, 384, 256
MODEL = f"""
    --num-layers 2 --hidden-size {HIDDEN} --num-attention-heads 4 --position-embedding-type rope
    --normalization RMSNorm --disable-bias-linear --swiglu --hidden-dropout 0 --attention-dropout 0
    --num-experts {EXPERTS} --moe-router-topk 2 --moe-ffn-hidden-size {EXPERT_WIDTH}
    --expert-model-parallel-size {RANKS} --moe-token-dispatcher-type alltoall
    --seq-length {SEQUENCE} --max-position-embeddings {SEQUENCE} --micro-batch-size 1 --global-batch-size 16
    --tokenizer-type NullTokenizer --vocab-size {VOCABULARY} --lr 1e-5 --train-iters 1000
""".split()
EVEN = ["--moe-router-force-load-balancing"]
ALL_TO_ALL_SHARE = 0.4
"""Of the plain step."""
QUICK_LINK = 1e9
"""Bytes a second for each rank. The default price of a replica on CPUs assumes it."""
_SKEWED = "skewed", "replicas"
_MOST_CALIBRATIONS, _CLOSE_ENOUGH = 4, 0.015


class Contender:
    """Runs the real trainer, with the benchmark's model and these further flags."""

    def __init__(self, flags: Sequence[str]) -> None:
        self.flags = [*MODEL, *flags]
        args = initialize.checked(validation.read(self.flags))
        initialize.start(args)
        self._trainer = training.build_trainer(args, _gpt.model_provider, _gpt.forward_step)
        self._trainer.optimizer.clear_grads_while_updating()
        self._globals = dict(global_vars.running)
        self._data = Split([_random_batches()], None)
        self.moe_layers = [part for part in self._trainer.model[0].modules() if isinstance(part, MoELayer)]
        self.step()  # It warms up, and gives replicas the loads from which they are planned.

    def step(self) -> float:
        global_vars.running.update(self._globals)
        return _link.timed(lambda: self._trainer.train_step(self._data))

    def plan(self, more_flags: Sequence[str] = ()) -> Plan:
        return plan_tool.read([*self.flags, "--world-size", str(RANKS), "--device", "cpu", *more_flags])


def _random_batches() -> Iterator[dict[str, Tensor]]:
    generator = torch.Generator().manual_seed(dist.get_rank())
    while True:
        ids = torch.randint(VOCABULARY, (1, SEQUENCE + 1), generator=generator)
        places, everywhere = torch.arange(SEQUENCE)[None], torch.ones(1, SEQUENCE)
        yield {"tokens": ids[:, :-1], "labels": ids[:, 1:], "position_ids": places, "loss_mask": everywhere}


def measured_rates() -> dict[str, float]:
    """Time bare products, a copy and an all-to-all. No step of the trainer enters these rates."""
    rows, experts = torch.randn(SEQUENCE, HIDDEN), 4
    weights = ExpertWeights(
        torch.randn(experts, 2 * EXPERT_WIDTH, HIDDEN), torch.randn(experts, HIDDEN, EXPERT_WIDTH)
    )
    ids, swiglu = torch.arange(SEQUENCE)[:, None] % experts, Activation(F.silu, gated=True)
    products = partial(routed_experts, rows, ids, torch.ones(SEQUENCE, 1), weights, swiglu, "cpp")
    flops = _link.rate(products, 2 * SEQUENCE * 3 * EXPERT_WIDTH * HIDDEN, repeats=10)
    source, copy = torch.zeros(2, 2**23)
    copied = _link.rate(lambda: copy.copy_(source), 2 * source.nbytes, repeats=4)
    return {
        "--measured-tflops": flops / 1e12,
        "--measured-memory-rate": copied / 1e9,
        "--measured-node-rate": _link.sending_rate(rows.nbytes) / 1e9,
    }


def routed_imbalance(contender: Contender) -> float:
    """Count the routers' choices in a step, and return the busiest rank's share over the mean."""
    loads = torch.zeros(RANKS)

    def count(routing: Routing, _: Tensor | None) -> None:
        loads.add_(torch.bincount(routing.experts.flatten() // (EXPERTS // RANKS), minlength=RANKS))

    for layer in contender.moe_layers:
        layer.on_routing = count
    contender.step()
    for layer in contender.moe_layers:
        layer.on_routing = None
    dist.all_reduce(loads)
    return float(loads.max() / loads.mean())


def slow_the_link(plain: Contender) -> tuple[float, float]:
    """Slow it until the step's all-to-all bytes, at the rate of a bare all-to-all, take their share of it.

    Return the link's limit, and those bytes.
    """
    run = plain.plan().run
    size = run.microbatches * traffic.per_microbatch(Model(run), run.stages[0])["tp_ep"]
    rest, efficiency = plain.step(), 1.0
    for _ in range(_MOST_CALIBRATIONS):
        wanted = size / (rest * ALL_TO_ALL_SHARE / (1 - ALL_TO_ALL_SHARE))
        limit = RANKS * wanted / efficiency
        _link.limit(limit)
        reached = _link.sending_rate(4 * SEQUENCE * HIDDEN)
        efficiency = RANKS * reached / limit
        step = median(plain.step() for _ in range(3))
        if abs(size / reached / step - ALL_TO_ALL_SHARE) <= _CLOSE_ENOUGH:
            break
        rest = step - size / reached
    return limit, size


def compare(contenders: dict[str, Contender], rounds: int, imbalance: float) -> dict[str, Any]:
    """Time the steps and the bare operations in turns, then plan each step from the latter's medians."""
    steps: dict[str, list[float]] = {name: [] for name in contenders}
    samples = []
    for _ in range(rounds):
        samples.append(measured_rates())
        for name, contender in contenders.items():
            steps[name].append(contender.step())
    rates = {flag: float(f"{median(sample[flag] for sample in samples):.3g}") for flag in samples[0]}
    flags = [f"{flag}={value}" for flag, value in rates.items()]
    planned = {}
    for name, contender in contenders.items():
        skew = [f"--rank-imbalance={imbalance}"] if name in _SKEWED else []
        planned[name] = contender.plan([*flags, *skew]).seconds
    return {"steps": steps, "rates": rates, "planned": planned}


def _rank(rank: int, folder: Path, rounds: int, cases: Sequence[str]) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=2), RANKS, rank)
    contenders = {"plain": Contender(EVEN)}
    if "overlap" in cases:
        contenders["overlap"] = Contender([*EVEN, "--overlap-moe-expert-parallel-comm"])
    if "replicas" in cases:
        contenders["skewed"] = Contender(hot_experts.SKEW.split())
        contenders["replicas"] = Contender([*hot_experts.SKEW.split(), "--moe-num-replica-experts", "2"])
    imbalance = routed_imbalance(contenders["skewed"]) if "replicas" in cases else 1
    gc.disable()  # As in the trainer's loop.
    limit, size = slow_the_link(contenders["plain"])
    found: dict[str, Any] = {"imbalance": imbalance, "all_to_all_bytes": size}
    found["slow"] = compare(contenders, rounds, imbalance) | {"limit": limit}
    if "replicas" in cases:
        _link.limit(RANKS * QUICK_LINK)
        skewed = {name: contenders[name] for name in _SKEWED}
        found["quick"] = compare(skewed, rounds, imbalance) | {"limit": RANKS * QUICK_LINK}
    if rank == 0:
        (folder / "results.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, rounds, *cases = sys.argv[1:]
    torch.multiprocessing.start_processes(
        _rank, (Path(folder), int(rounds), cases), RANKS, start_method="fork"
    )
