"""The devices that a run can be planned for."""

import os
import resource
from dataclasses import dataclass, replace

import torch

from megatron.core import parallel_state

GIB = 2**30
USABLE = 0.9
"""Of a device's memory. The rest goes to the runtime, communication buffers and gaps between tensors."""
GEMM_EFFICIENCY, LINK_EFFICIENCY = 0.65, 0.7
"""The shares of their peak rates that products and transfers are taken to reach."""
CPU_SOCKET_RATE = 1e9
"""Bytes a second that one core sends, while it receives as many."""


@dataclass(frozen=True)
class Device:
    """Rates are per second and per rank; those of links count one direction."""

    name: str
    memory: int
    flops_16_bit: float
    flops_32_bit: float
    memory_rate: float
    node_rate: float
    network_rate: float
    node_size: int = 8

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def usable_memory(self) -> int:
        return int(USABLE * self.memory)

    def reaching(
        self, flops: float | None, memory: float | None, node: float | None, network: float | None
    ) -> "Device":
        """Return a device that reaches these measured rates, as far as they are given."""
        return replace(
            self,
            flops_16_bit=flops / GEMM_EFFICIENCY if flops else self.flops_16_bit,
            flops_32_bit=flops / GEMM_EFFICIENCY if flops else self.flops_32_bit,
            memory_rate=memory or self.memory_rate,
            node_rate=node / LINK_EFFICIENCY if node else self.node_rate,
            network_rate=network / LINK_EFFICIENCY if network else self.network_rate,
        )


GPUS = {
    "a100": Device("a100", 80 * GIB, 312e12, 19.5e12, 2.0e12, 300e9, 25e9),
    "h100": Device("h100", 81559 * 2**20, 989e12, 67e12, 3.35e12, 450e9, 50e9),
    "h200": Device("h200", 143771 * 2**20, 989e12, 67e12, 4.8e12, 450e9, 50e9),
    "b200": Device("b200", 183359 * 2**20, 2250e12, 75e12, 7.7e12, 900e9, 50e9),
}
"""The SXM parts in nodes of eight, with one network adapter each."""


def cpu(ranks: int) -> Device:
    """Describe one core of this machine, whose memory `ranks` ranks share."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // ranks
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    memory = memory if limit == resource.RLIM_INFINITY else min(memory, limit)
    return Device("cpu", memory, 100e9, 100e9, 10e9, CPU_SOCKET_RATE, CPU_SOCKET_RATE, node_size=ranks)


def in_use() -> Device:
    """Describe what this process trains on. An unknown GPU gets its own memory and the rates of an A100."""
    node_of_rank = parallel_state.nodes().of_rank
    node_size = node_of_rank.count(0)
    if not torch.cuda.is_available():
        return replace(cpu(int(os.environ.get("LOCAL_WORLD_SIZE", 1))), node_size=node_size)
    gpu = torch.cuda.get_device_properties()
    known = next((device for name, device in GPUS.items() if name in gpu.name.lower()), GPUS["a100"])
    if not any(node_of_rank):  # A run on one node need not use all its cards.
        node_size = max(node_size, known.node_size)
    return replace(known, name=gpu.name, memory=gpu.total_memory, node_size=node_size)
