"""A model of an H100's time for listed operations, and for a whole step. Nothing overlaps in it.

Every rate here is an assumption. None was measured on our code.
"""

from collections import defaultdict
from collections.abc import Sequence

from benchmarks._operations import ALL_TO_ALL, ATTENTION, COLLECTIVE, GEMM, GLUE, HOST_READ, Operation
from megatron.training._plan import traffic
from megatron.training._plan.plan import Plan

FLOPS = {
    "cuBLAS": 670e12,
    "CUTLASS": 670e12,
    "Triton": 540e12,
    "cuBLAS misaligned": 140e12,
    "cuBLAS fp32": 50e12,
    "cuDNN attention": 500e12,
    "flash attention": 300e12,
}
GEMM_BYTES = 2.8e12
GLUE_BYTES = {"torch": 2.0e12, "Triton": 2.8e12}
PADDED_ROWS = 64
"""For each expert of a grouped GEMM: half a tile."""
SHORTEST_KERNEL, PER_HOST_READ, PER_MESSAGE = 3e-6, 50e-6, 20e-6
HOST_PER_OPERATION = 33e-6
"""Python and the launch: about 7.5 ms for a layer of 230 operations."""
LINK_EFFICIENCY = 0.7

Seconds = dict[str, float]
"""By what they are spent on."""


def seconds(operation: Operation, plan: Plan) -> float:
    """Model the device's time. A layer's collectives stay in a node, and a rank keeps its own share."""
    if operation.kind == HOST_READ:
        return PER_HOST_READ
    if operation.kind in (ALL_TO_ALL, COLLECTIVE):
        leaving = operation.bytes * (1 - 1 / plan.run.ep)
        return PER_MESSAGE + leaving / (LINK_EFFICIENCY * plan.run.device.node_rate)
    if operation.kind == GLUE:
        return max(operation.bytes / GLUE_BYTES[operation.engine], SHORTEST_KERNEL)
    assert operation.kind in (GEMM, ATTENTION)
    computing = operation.flops * (1 + PADDED_ROWS * operation.padding) / FLOPS[operation.engine]
    moving = operation.bytes / GEMM_BYTES
    return (computing**3 + moving**3) ** (1 / 3)


def step(
    plan: Plan, layer: Sequence[Operation], first: Sequence[Operation], last: Sequence[Operation]
) -> Seconds:
    """Model the seconds of a step by their use, on the slowest pipeline stage.

    `first` and `last` are what the first and the last stage do with a micro-batch besides their layers.
    """
    run = plan.run
    stages = []
    for rank, chunks in enumerate(run.stages):
        layers = sum(len(chunk.layers) for chunk in chunks)
        passes = _layers(layer, layers, plan)
        if rank == 0:
            passes["embedding"] = total(_layers(first, 1, plan))
        if rank == run.pp - 1:
            passes["output layer and loss"] = total(_layers(last, 1, plan))
        sends = sum(2 - chunk.is_first - chunk.is_last for chunk in chunks)
        passes["pipeline sends"] = _between_nodes(plan, sends * run.scenario.stream, sends)
        uses = _times(passes, run.microbatches)
        uses["pipeline bubble"] = total(uses) * plan.bubble / (1 - plan.bubble)
        for load in traffic.by_axis(run, traffic.after_backward(run, chunks)).values():
            uses["gradients and weights sent"] += _between_nodes(plan, load.bytes, load.messages)
        uses["optimizer"] = 2 * sum(plan.states[rank]) / GLUE_BYTES["torch"]
        stages.append(uses)
    return max(stages, key=total)


def total(uses: Seconds) -> float:
    return sum(uses.values())


def _layers(layer: Sequence[Operation], layers: int, plan: Plan) -> Seconds:
    """Run all forward passes, then all backward ones. The host runs ahead until it reads a result."""
    forward = [operation for operation in layer if not operation.is_backward]
    backward = [operation for operation in layer if operation.is_backward]
    uses: Seconds = defaultdict(float)
    host = device = 0.0
    for operation in forward * layers + backward * layers:
        host += HOST_PER_OPERATION
        idle, busy = max(host - device, 0), seconds(operation, plan)
        uses["waiting for the host"] += idle
        uses[operation.kind] += busy
        device += idle + busy
        if operation.kind == HOST_READ:
            host = device
    return uses


def _between_nodes(plan: Plan, size: float, messages: float) -> float:
    return messages * PER_MESSAGE + size / (LINK_EFFICIENCY * plan.run.device.network_rate)


def _times(uses: Seconds, factor: float) -> Seconds:
    return defaultdict(float, {use: time * factor for use, time in uses.items()})
