"""Gloo ranks in a network namespace of their own, whose loopback can be slowed without privileges."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from statistics import median

import torch
import torch.distributed as dist

_LOOPBACK = "ip link set lo up mtu 9000"
_LIMIT = "tc qdisc replace dev lo root tbf latency 2s"
_LEAST_BURST, _BURST_SECONDS = 2**15, 0.0005
_SYSTEM_PROGRAMS = "/usr/sbin:/sbin"
_SECONDS = 30


def in_a_namespace(command: Sequence[str]) -> list[str]:
    """Return a command that runs this one there, or exit if this machine cannot do that."""
    os.environ["PATH"] += os.pathsep + _SYSTEM_PROGRAMS
    way_out = "Give --cases that are not timed, or use a Linux machine that allows user namespaces."
    if missing := [name for name in ("unshare", "ip", "tc") if not shutil.which(name)]:
        sys.exit(f"A slow link needs {', '.join(missing)}, from util-linux and iproute2. {way_out}")
    shell = ["unshare", "--map-root-user", "--net", "sh", "-c"]
    trial = [*shell, f"{_LOOPBACK} && {_LIMIT} rate 1gbit burst {_LEAST_BURST}"]
    done = subprocess.run(trial, capture_output=True, text=True, timeout=_SECONDS)
    if done.returncode:
        sys.exit(f"This machine cannot slow a link of its own ({done.stderr.strip()}). {way_out}")
    return [*shell, f'{_LOOPBACK} && exec "$@"', "sh", *command]


def limit(bytes_per_second: float) -> None:
    """Set what all ranks together can send. A collective, for ranks that run `in_a_namespace` only."""
    dist.barrier()
    if dist.get_rank() == 0:
        burst = max(round(_BURST_SECONDS * bytes_per_second), _LEAST_BURST)
        command = f"{_LIMIT} rate {round(8 * bytes_per_second)}bit burst {burst}"
        subprocess.run(command.split(), check=True, timeout=_SECONDS)
    dist.barrier()


def timed(work: Callable[[], object]) -> float:
    """Return the seconds that the slowest rank takes, if all start together."""
    dist.barrier()
    start = time.perf_counter()
    work()
    seconds = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def rate(work: Callable[[], object], amount: float, repeats: int) -> float:
    """Return the amount that a rank gets done in a second, while all do the same."""
    return repeats * amount / median(timed(lambda: [work() for _ in range(repeats)]) for _ in range(3))


def sending_rate(size: int) -> float:
    """Measure the bytes that a rank sends in a second, in bare all-to-alls of `size` bytes for each peer."""
    ranks = dist.get_world_size()
    outward, inward = torch.zeros(2, ranks * size, dtype=torch.uint8)
    return rate(lambda: dist.all_to_all_single(inward, outward), (ranks - 1) * size, repeats=4)
