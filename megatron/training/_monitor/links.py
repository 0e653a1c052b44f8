"""The start-up check: how fast the links and the device are, and so how much of a step is communication.

All measuring happens in a gradient buffer, which holds zeros before and after, so it takes no memory.
Only a pipeline stage without weights allocates one.
"""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from glob import glob
from math import isqrt
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from megatron.core import parallel_state
from megatron.core._base import hardware
from megatron.core._base.wording import duration, rank_names, size
from megatron.core._parallel import comm
from megatron.training._flags import description
from megatron.training._flags.args import Args
from megatron.training._plan import devices, traffic

_REMEDIES = {
    "tp": "keep tensor parallelism within a machine, or lower it",
    "cp": "lower --context-parallel-size",
    "pp": "use fewer virtual pipeline stages",
    "tp_ep": "keep expert parallelism within a machine, with --moe-token-dispatcher-type alltoall",
    "dp_cp": "raise --global-batch-size, and add --overlap-grad-reduce",
    "expt_dp": "raise --expert-model-parallel-size or --global-batch-size",
}
_ASSUMED_MFU = 0.5
_TRIALS = 3
_LEAST_ZEROS = 64
_MESSAGE_BYTES = (4, 2**16, 2**20, 2**23, 2**26)
_LONG_ENOUGH = 0.01
"""Seconds. A trial that takes this long is not followed by a larger one."""
_NEGLIGIBLE = 0.1
"""Seconds of communication in a step that are not worth a warning, whatever their share."""


@dataclass(frozen=True)
class Link:
    latency: float
    bytes_per_second: float
    slowest: int
    """A rank of the group that gave these figures."""

    def seconds(self, load: traffic.Traffic) -> float:
        return load.messages * self.latency + load.bytes / self.bytes_per_second


@dataclass(frozen=True)
class Checked:
    peak_flops: float
    """Of one rank."""
    speed: str
    links: list[str]
    warning: str | None = None


def check(args: Args, model: Sequence[Any], flops_per_step: float) -> Checked:
    """Measure the device and the links. It is a collective, with the same result on all ranks."""
    zeros, common_length = _scratch(model)
    peak, source = max(comm.all_gather_objects(_peak(zeros, args.params_dtype), comm.world()))
    zeros = zeros[:common_length]
    speed = f"MFU is against {peak / 1e9:,.0f} GFLOP/s for each rank, {source}"
    if not (loads := traffic.per_step(args)):
        return Checked(peak, description.rows([("speed", speed)]), [])
    lines, seconds, links = [], {}, dict[tuple[int, ...], Link]()
    for axis, load in loads.items():
        group = getattr(parallel_state.default_groups(), axis)
        if (ranks := tuple(comm.members(group))) not in links:
            links[ranks] = _measure(group, zeros)
        link = links[ranks]
        seconds[axis] = link.seconds(load), link.slowest
        lines.append(
            f"{'link:':<12}{traffic.AXES[axis]}, {len(ranks)} ranks: "
            f"bandwidth {size(link.bytes_per_second)}/s, latency {duration(link.latency)}; "
            f"{size(load.bytes)} a step, about {duration(seconds[axis][0])}"
        )
    moving = sum(time for time, _ in seconds.values())
    computing = flops_per_step / args.world_size / (peak * _ASSUMED_MFU)
    speed += (
        f"; communication will take about {moving / (moving + computing):.0%} of a step, less if overlapped"
    )
    speed = description.rows([("speed", speed)])
    if moving < max(computing, _NEGLIGIBLE):
        return Checked(peak, speed, lines)
    axis = max(seconds, key=lambda axis: seconds[axis])
    machines = comm.all_gather_objects(_Machine.here(), comm.world())
    warning = (
        f"warning: communication will dominate, at about {duration(moving)} a step beside "
        f"{duration(computing)} of compute. Most is {traffic.AXES[axis]}, whose link is slowest at rank "
        f"{seconds[axis][1]}. Likely causes: {'; '.join(likely_causes(machines))}; "
        f"too little work for this layout ({_REMEDIES[axis]})."
    )
    return Checked(peak, speed, lines, warning)


def _scratch(model: Sequence[Any]) -> tuple[Tensor, int]:
    """Return zeros on this rank's device, and how many of them every rank has. It is a collective."""
    buffers = [bucket.grads.view(torch.float32) for chunk in model for bucket in chunk.buckets]
    lengths = comm.all_gather_objects(max(map(len, buffers), default=0), comm.world())
    shortest = min((length for length in lengths if length), default=_LEAST_ZEROS)
    common_length = min(shortest, max(_MESSAGE_BYTES) // 4)
    if buffers:
        return max(buffers, key=len), common_length
    return torch.zeros(common_length, dtype=torch.float32, device=hardware.accelerator()), common_length


def _measure(group: comm.Group, zeros: Tensor) -> Link:
    """Time all-reduces of growing size, on all groups of the axis at once, as in a step."""
    world, ranks = comm.world(), comm.size(group)
    times = []
    for count in sorted({min(wanted // 4, len(zeros)) for wanted in _MESSAGE_BYTES}):
        own = _best_time(partial(comm.all_reduce, zeros[:count], group), zeros.device)
        everyone = comm.all_gather(torch.tensor([own], device=comm.device(world)), world)
        times.append(float(everyone.max()))
        if count > 1 and times[-1] > max(_LONG_ENOUGH, min(4 * times[0], 10 * _LONG_ENOUGH)):
            break
    sent = 4 * count * 2 * (ranks - 1) / ranks
    return Link(min(times), sent / max(times[-1] - min(times), times[-1] / 2), int(everyone.argmax()))


def _peak(zeros: Tensor, dtype: torch.dtype) -> tuple[float, str]:
    name = torch.cuda.get_device_name().lower() if zeros.is_cuda and dtype.itemsize == 2 else ""
    for known, device in devices.GPUS.items():
        if known in name.replace("-", " ").split() and "pcie" not in name and "nvl" not in name:
            return device.flops_16_bit, "the device's peak"
    # Most CPUs multiply 16-bit matrices slowly, and our kernels then widen them.
    rates = [_gemm_rate(zeros.view(kind)) for kind in {dtype, torch.float32 if zeros.is_cpu else dtype}]
    return max(rates), "a measured GEMM rate"


def _gemm_rate(zeros: Tensor) -> float:
    largest = isqrt(len(zeros) // 2)
    rates = []
    for n in sorted({min(2**power, largest // 8 * 8 or largest) for power in range(6, 14)}):
        matrix, product = zeros[: 2 * n * n].view(2, n, n)
        seconds = _best_time(partial(torch.mm, matrix, matrix, out=product), zeros.device)
        rates.append(2 * n**3 / seconds)
        if seconds > _LONG_ENOUGH / (10 if n > 256 else 1):
            break
    return max(rates)


def _best_time(work: Callable[[], Any], device: torch.device) -> float:
    times = []
    for _ in range(_TRIALS):
        start = perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(perf_counter() - start)
    return min(times)


@dataclass(frozen=True)
class _Machine:
    host: str
    cores: int
    has_gpu: bool
    has_infiniband: bool
    switches: list[str]

    @classmethod
    def here(cls) -> "_Machine":
        names = ("NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE")
        switches = [f"{name}=1" for name in names if os.environ.get(name) == "1"]
        has_infiniband = bool(glob("/dev/infiniband/uverbs*"))
        return cls(
            socket.gethostname(), os.cpu_count() or 1, torch.cuda.is_available(), has_infiniband, switches
        )


def likely_causes(machines: Sequence[_Machine]) -> Iterator[str]:
    """Guess why the links are slow, from what each rank sees."""
    hosts = [machine.host for machine in machines]
    blind = [rank for rank, machine in enumerate(machines) if not machine.has_infiniband]
    if len(set(hosts)) > 1 and blind:
        yield f"no InfiniBand device for {rank_names(blind)} (a container needs /dev/infiniband)"
    for switch in sorted({switch for machine in machines for switch in machine.switches}):
        yield f"{switch} is set"
    if hosts.count(hosts[0]) > machines[0].cores:
        yield f"{hosts.count(hosts[0])} ranks share {machines[0].cores} cores"
    if len(set(hosts)) > 1:
        yield "a slow or wrong network interface (see NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME)"
    elif machines[0].has_gpu:
        yield "GPUs without NVLink or peer-to-peer access (see nvidia-smi topo -m)"
    else:
        yield "a busy machine, or a slow or throttled network interface"
