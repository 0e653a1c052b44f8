"""The seconds that a rank needs to compute or to send something."""

from megatron.core.transformer._costs.cost import CALLS, FLOPS, MOVED, Work
from megatron.core.transformer._kernel_cases import gathers_tokens
from megatron.core.transformer._settings.context_exchange import ALL_TO_ALL, RING, exchange_of
from megatron.training._plan.devices import CPU_SOCKET_RATE, GEMM_EFFICIENCY, LINK_EFFICIENCY
from megatron.training._plan.run import Run

_SECONDS_PER_LAUNCH, _SECONDS_PER_MESSAGE = 10e-6, 20e-6


def computing(run: Run, work: Work) -> float:
    device = run.device
    rate = (device.flops_16_bit if run.width == 2 else device.flops_32_bit) * GEMM_EFFICIENCY
    busy = work.get(FLOPS, 0) / rate + work.get(MOVED, 0) / device.memory_rate
    launching = work.get(CALLS, 0) * _SECONDS_PER_LAUNCH
    return busy + launching if device.is_cpu else max(busy, launching)  # Only a GPU's host runs ahead.


def sending(run: Run, work: Work) -> dict[str, float]:
    """List the seconds of each group that sends anything."""
    return {
        group: work[group] * _per_byte(run, group) + work[f"{group} messages"] * _SECONDS_PER_MESSAGE
        for group in run.groups
        if group in work
    }


def hideable(run: Run, work: Work, group: str) -> float:
    """Return the seconds of a group's sending that leave the rank free. A CPU copies the bytes itself."""
    seconds = sending(run, work).get(group, 0)
    if not run.device.is_cpu:
        return seconds
    return max(seconds - work.get(group, 0) / (CPU_SOCKET_RATE * LINK_EFFICIENCY), 0)


def between_nodes(run: Run, work: Work) -> float:
    """Count the bytes that the busiest rank sends to other nodes."""
    return sum(work[group] * _leaving(run, group) for group in run.groups if group in work)


def _per_byte(run: Run, group: str) -> float:
    """Return the seconds that a byte takes in this group.

    Both links work at once. A collective's rings pass every byte along the node's link too.
    """
    device, leaving = run.device, _leaving(run, group)
    is_direct = _is_to_a_neighbour(run, group) or _is_all_to_all(run, group)
    staying = 1 - leaving if is_direct else float(run.in_node(group) > 1)
    return max(leaving / device.network_rate, staying / device.node_rate) / LINK_EFFICIENCY


def _leaving(run: Run, group: str) -> float:
    """Return the share of its bytes that the busiest rank's network adapter carries."""
    ranks, neighbours = run.groups[group], run.in_node(group)
    if neighbours == ranks:
        return 0
    if _is_to_a_neighbour(run, group):
        return 1
    if _is_all_to_all(run, group):
        return (ranks - neighbours) / (ranks - 1)
    return 1 / neighbours  # Rings leave a node through the adapters of all their ranks there.


def _is_to_a_neighbour(run: Run, group: str) -> bool:
    return group in ("pp", "embd") or (group == "cp" and exchange_of(run.config, 1) == RING)


def _is_all_to_all(run: Run, group: str) -> bool:
    if group == "cp":
        return exchange_of(run.config, 1) == ALL_TO_ALL
    return group == "ep" or (group == "tp_ep" and not gathers_tokens(run.config))
