"""What the diagnostics that are on by default cost, as a share of a step of the `fine` model.

Comparing runs with and without them would drown in noise, so their code is timed directly, inside a real run.
The 40 timed steps hold one log line and one full garbage collection, where the defaults have one in 100.
Flags go on to the trainer, and it also runs under torchrun. Megatron's own log line is counted in too.
"""

import contextlib
import io
import sys
import tempfile
import threading
import time
import timeit
from collections import Counter
from typing import Any

import numpy as np
import torch

from megatron.cli import main as megatron
from megatron.core._base import phases
from megatron.core._parallel import comm
from megatron.training import _loop
from megatron.training._monitor import bad_steps, garbage, links, routers
from megatron.training._monitor.log import Log

FINE = """
    --num-layers 4 --hidden-size 256 --num-attention-heads 8 --group-query-attention --num-query-groups 4
    --num-experts 64 --moe-router-topk 8 --ffn-hidden-size 128 --swiglu --moe-aux-loss-coeff 0.01
    --moe-token-dispatcher-type alltoall --normalization RMSNorm --position-embedding-type rope
    --disable-bias-linear --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
    --seq-length 256 --max-position-embeddings 256 --micro-batch-size 8 --lr 1e-4 --lr-decay-style constant
    --mock-data --tokenizer-type NullTokenizer --vocab-size 8192 --eval-iters 0
    --train-iters 42 --log-interval 40 --manual-gc-interval 40
"""
PARTS: dict[str, list[tuple[Any, str]]] = {
    "phase timers": [(phases.Recorder, "_enter"), (phases.Recorder, "_leave"), (phases, "in_backward")],
    "counting expert load": [(routers.LoadCounter, "_count")],
    "garbage collection": [(garbage, "collect")],
    "bad steps": [(bad_steps, "guarded_step")],
    "gathering, judging, log and metrics file": [(Log, "add")],
}
spent: Counter[str] = Counter()
calls: Counter[str] = Counter()


def time_calls(part: str, owner: Any, name: str, sign: int = 1) -> None:
    original = getattr(owner, name)

    def timed(*arguments: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        result = original(*arguments, **keywords)
        spent[part] += sign * (time.perf_counter() - start)  # type: ignore[assignment]
        calls[name] += 1
        return result

    setattr(owner, name, timed)


def watchdog_seconds() -> float:
    threads = [thread.ident or 0 for thread in threading.enumerate() if thread.name.startswith("watchdog")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in threads)


def empty_phase() -> None:
    with phases.phase("router"):
        pass


def main() -> None:
    wrapper = timeit.timeit(empty_phase, number=10_000) / 10_000  # What surrounds `_enter` and `_leave`.
    for part, functions in PARTS.items():
        for owner, name in functions:
            time_calls(part, owner, name)
    time_calls("start-up", links, "check")
    train_step = _loop.Trainer.train_step
    rows: list[list[float]] = []
    results: list[Any] = []

    def noting(trainer: _loop.Trainer, data: Any) -> Any:
        if not rows:
            time_calls("bad steps", trainer.optimizer, "step", sign=-1)
        parts = {part: float(spent[part]) for part in PARTS}
        parts["phase timers"] += wrapper * calls["_enter"]
        rows.append([*parts.values(), watchdog_seconds(), time.perf_counter()])
        if trainer.args.iteration + 1 == trainer.args.train_iters:
            by_rank = comm.all_gather_objects(rows, comm.world())
            if trainer.args.rank == 0:
                results.extend(by_rank)
        return train_step(trainer, data)

    _loop.Trainer.train_step = noting  # type: ignore[method-assign, assignment]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        megatron(["pretrain", *FINE.split(), "--metrics-file", f"{folder}/metrics.jsonl", *sys.argv[1:]])
    if results:
        report(np.diff(results, axis=1)[:, 1:])


def report(seconds: np.ndarray) -> None:
    """Print each part's cost. `seconds` is [ranks, steps, parts]."""
    *costs, step = seconds.mean(1).max(0)
    # An early rank waits in the log's collectives, as it would in the next step's.
    costs[len(PARTS) - 1] = seconds[..., len(PARTS) - 1].min(0).mean()
    ranks, steps, _ = seconds.shape
    print(
        f"ranks: {ranks}, threads each: {torch.get_num_threads()}; mean of {steps} steps: {1e3 * step:.0f} ms"
    )
    for name, cost in zip([*PARTS, "watchdog threads", "all"], [*costs, sum(costs)], strict=True):
        print(f"{name:<42}{1e3 * cost:7.3f} ms {cost / step:7.2%}")
    print(f"link check and GEMM rate, once: {1e3 * spent['start-up']:.0f} ms")


if __name__ == "__main__":
    main()
