"""Whole training steps of our trainer against Hugging Face's models, on uniformly random tokens.

All contenders on a model stay in memory and take turns step by step, so that drift in the machine's speed
reaches all alike, and the peer compiles once. `laptop` needs about 3 GB for each contender.

The peers are `stock`; `malloc`, with glibc's malloc tuned; and `compile`, with that and `torch.compile`.
In bf16 both sides keep master weights, summed gradients and Adam's moments in fp32. We store the model's
weights and activations in bf16. The peer uses autocast, as its Trainer does: dense products and attention
are bf16, but the residual stream and the experts stay fp32, since autocast passes over `grouped_mm`.
"""

import argparse
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import torch

from benchmarks import _runs
from benchmarks._turns import Contender

_MALLOC_SETTINGS = f"mmap_max=0 trim_threshold={2**34} top_pad={2**26} hugetlb=1".split()
_TUNED_MALLOC = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in _MALLOC_SETTINGS)}
PEERS = {"stock": ([], {}), "malloc": ([], _TUNED_MALLOC), "compile": (["--compile"], _TUNED_MALLOC)}
"""The flags and the environment of each."""
PRECISIONS = {"fp32": [], "bf16": ["--bf16"]}


@dataclass
class Entry:
    """A contender and its results."""

    name: str
    process: Contender
    is_ours: bool
    seconds: list[float] = field(default_factory=list)
    """Of each round's step."""
    is_too_slow: bool = False
    megabytes: float = 0

    def step(self, limit: float) -> float:
        """Take a step. One that passes the limit is its last, and counts as just the limit."""
        try:
            return self.process.step(limit)
        except TimeoutError:
            self.is_too_slow = True
            self.process.stop()
            print(f"  {self.name}: stopped, as a step took over {limit:g} s", flush=True)
            return limit


def gemm_gflops() -> float:
    """Measure this machine's yardstick: the rate of a large square fp32 product, at its best of two."""
    size, seconds = 2048, []
    a, b, out = (torch.randn(size, size) for _ in range(3))
    for _ in range(2):
        start = time.perf_counter()
        torch.mm(a, b, out=out)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) / 1e9


def started(model: str, args: argparse.Namespace, stack: ExitStack) -> Iterator[Entry]:
    """Start the contenders one by one, and take each through its warm-up."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    flags = _runs.flags_on_random_tokens(_runs.models()[model], folder)
    flags += ["--train-iters", str(args.warm_up + args.rounds + 1)]
    for precision in args.precisions:
        words = ["-m", "benchmarks._our_steps", *flags, *PRECISIONS[precision]]
        ours = Entry(f"ours {precision}", stack.enter_context(Contender(words, {})), is_ours=True)
        ours.process.wait(_runs.MOST_SECONDS)  # This includes its first step.
        yield warmed_up(ours, args.warm_up - 1, _runs.MOST_SECONDS)
    for precision in args.peer_precisions or args.precisions:
        for name in args.peers:
            own_flags, environment = PEERS[name]
            words = ["-m", "benchmarks.peer_hf", model, *own_flags, *PRECISIONS[precision]]
            peer = Entry(f"{name} {precision}", stack.enter_context(Contender(words, environment)), False)
            peer.process.wait(_runs.MOST_SECONDS)
            seconds = peer.step(_runs.MOST_SECONDS if name == "compile" else args.step_limit)
            if name == "compile":
                print(f"  {peer.name}: the first step, which compiles, took {seconds:.0f} s", flush=True)
            yield warmed_up(peer, args.warm_up - 1, args.step_limit)


def warmed_up(entry: Entry, steps: int, limit: float) -> Entry:
    for _ in range(steps):
        if not entry.is_too_slow:
            entry.step(limit)
    return entry


def compare(model: str, args: argparse.Namespace) -> None:
    print(model, flush=True)
    rates = []
    with ExitStack() as stack:
        entries = list(started(model, args, stack))
        for _ in range(args.rounds):
            rates.append(gemm_gflops())
            for entry in entries:
                if not entry.is_too_slow:
                    entry.seconds.append(entry.step(_runs.MOST_SECONDS if entry.is_ours else args.step_limit))
        for entry in entries:
            if not entry.is_too_slow:
                entry.megabytes = _runs.peak_megabytes(entry.process.stop())
    report(model, entries, median(rates), args.step_limit)


def report(model: str, entries: list[Entry], gemm_rate: float, step_limit: float) -> None:
    spec = _runs.models()[model]
    tokens = spec["batch_size"] * spec["seq_length"]
    (flops_per_token,) = re.findall(r"FLOPs per token: (\d+)", entries[-1].process.output)
    for entry in entries:
        if not entry.is_too_slow:
            speed = tokens / median(entry.seconds)
            share = speed * int(flops_per_token) / gemm_rate / 1e9
            print(
                f"  {entry.name}: {speed:.0f} tokens/s, {entry.megabytes:.0f} MB, "
                f"{share:.2f} of an fp32 GEMM rate of {gemm_rate:.0f} GFLOP/s"
            )
    for ours in (entry for entry in entries if entry.is_ours):
        for other in (entry for entry in entries if entry is not ours):
            print(f"  {ours.name} against {other.name}: {verdict(ours, other, step_limit)}", flush=True)


def verdict(ours: Entry, other: Entry, step_limit: float) -> str:
    if other.is_too_slow:
        return f"speed over {step_limit / median(ours.seconds):.1f}x, by the step that was stopped"
    ratios = [theirs / own for own, theirs in zip(ours.seconds, other.seconds, strict=True)]
    return (
        f"speed {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"memory {ours.megabytes / other.megabytes:.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=_runs.models(), default=[*_runs.mixtrals(), "laptop"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--peer-precisions", nargs="+", choices=PRECISIONS, help="default: --precisions")
    parser.add_argument("--rounds", type=int, default=10, help="timed steps of each contender")
    parser.add_argument("--warm-up", type=int, default=_runs.WARM_UP_STEPS, help="untimed steps before them")
    parser.add_argument("--step-limit", type=float, default=60, help="seconds after which a peer is stopped")
    args = parser.parse_args()
    if min(args.rounds, args.warm_up, args.step_limit) <= 0:
        parser.error("--rounds, --warm-up and --step-limit must be positive")
    for model in args.models:
        compare(model, args)


if __name__ == "__main__":
    main()
