"""The seconds that a rank needs to compute or to send something."""

from megatron.core.transformer._costs.cost import CALLS, FLOPS, MOVED, Work
from megatron.core.transformer._kernel_cases import gathers_tokens
from megatron.training._plan.devices import GEMM_EFFICIENCY, LINK_EFFICIENCY
from megatron.training._plan.run import Run

_SECONDS_PER_LAUNCH, _SECONDS_PER_MESSAGE = 10e-6, 20e-6


def computing(run: Run, work: Work) -> float:
    device = run.device
    rate = (device.flops_16_bit if run.width == 2 else device.flops_32_bit) * GEMM_EFFICIENCY
    busy = work.get(FLOPS, 0) / rate + work.get(MOVED, 0) / device.memory_rate
    return max(busy, work.get(CALLS, 0) * _SECONDS_PER_LAUNCH)


def sending(run: Run, work: Work) -> dict[str, float]:
    """List the seconds of each group that sends anything."""
    return {
        group: work[group] * _per_byte(run, group) + work[f"{group} messages"] * _SECONDS_PER_MESSAGE
        for group in run.groups
        if group in work
    }


def between_nodes(run: Run, work: Work) -> float:
    """Count the bytes that leave a node, for each of its ranks."""
    return sum(work[group] * _leaving(run, group) for group in run.groups if group in work)


def _per_byte(run: Run, group: str) -> float:
    """Both links work at once. A ring passes every byte along the node's link too."""
    device, leaving = run.device, _leaving(run, group)
    staying = 1 - leaving if _is_direct(run, group) else float(run.in_node(group) > 1)
    return max(leaving / device.network_rate, staying / device.node_rate) / LINK_EFFICIENCY


def _leaving(run: Run, group: str) -> float:
    """Return the share of a rank's bytes that its network adapter carries."""
    ranks, neighbours = run.groups[group], run.in_node(group)
    if neighbours == ranks:
        return 0
    if group in ("pp", "embd"):
        return 1
    if _is_direct(run, group):
        return (ranks - neighbours) / (ranks - 1)
    return 1 / neighbours  # Rings leave a node through the adapters of all their ranks there.


def _is_direct(run: Run, group: str) -> bool:
    """Say whether each byte goes straight to the rank that needs it, and not round a ring."""
    if group == "tp_ep":
        return not gathers_tokens(run.config)
    return group in ("pp", "embd", "ep")
