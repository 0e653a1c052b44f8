"""What a rule on whole matrices, such as Muon, costs the mean rank of a pipeline stage in a step."""

from collections import Counter
from collections.abc import Iterator
from math import ceil, prod
from typing import NamedTuple

from megatron.core.optimizer._matrices import Form
from megatron.core.optimizer._rule import MatrixRule
from megatron.core.transformer._costs.cost import FLOPS, Work, sent, total
from megatron.training._plan.run import Chunk, Run

_COPIES = 5
"""The directions that a rank has received, their batch, two iterates, and as much in Gram matrices."""
_COPIES_IN_TRANSIT = 2
"""The buffers of a collective can outlive it."""


class _Shared(NamedTuple):
    """The dense weights or the experts' of one stage, in whole matrices."""

    data: str
    tensor: str
    ranks: int
    size: int
    uncut: int
    """The elements that every tensor-parallel rank holds."""
    largest: int
    flops: int
    width: int


def work(run: Run, chunks: tuple[Chunk, ...]) -> Work:
    """Count the FLOPs of the transforms, and the bytes on the way to a matrix's owner and back."""
    works: list[Work] = []
    for shared in _shared(run, chunks):
        replicas, parts = run.groups[shared.data], run.groups[shared.tensor]
        rounds, cut = ceil(shared.size / (shared.ranks * run.update_batch)), shared.size - shared.uncut
        held = (cut / parts + shared.uncut) * shared.width
        joined = held / replicas
        if run.args.use_distributed_optimizer:
            works.append(sent(shared.data, 2 * joined * (replicas - 1) / replicas, 2 * rounds))
        elif replicas > 1:  # Every owner's broadcast.
            works.append(sent(shared.data, held, replicas * rounds))
        there_and_back = (2 * cut / parts + shared.uncut) * shared.width / replicas
        works.append(sent(shared.tensor, there_and_back * (parts - 1) / parts, 2 * rounds))
        works.append({FLOPS: shared.flops / shared.ranks})
    return total(*works)


def temporary_bytes(run: Run, chunks: tuple[Chunk, ...]) -> int:
    """Count what the busiest rank needs in a round."""
    most = 0
    for shared in _shared(run, chunks):
        owned = max(min(shared.size // shared.ranks, run.update_batch), shared.largest)
        copies = _COPIES + _COPIES_IN_TRANSIT if shared.ranks > 1 else _COPIES
        most = max(most, copies * owned * shared.width)
    return most


def _shared(run: Run, chunks: tuple[Chunk, ...]) -> Iterator[_Shared]:
    rule = run.rule
    if not isinstance(rule, MatrixRule):
        return
    wholes = Counter(weight.whole for chunk in chunks for weight in run.weights(chunk) if weight.is_matrix)
    for is_expert, data, tensor in ((False, "dp_cp", "tp"), (True, "expt_dp", "expt_tp")):
        size = uncut = largest = flops = 0
        for whole, count in wholes.items():
            if whole.is_expert != is_expert:
                continue
            form = Form(rule, whole)
            matrices = count * prod(whole.shape[:-2]) // (run.ep if is_expert else 1)
            size += matrices * form.size
            if not any(split.axis == tensor for split in whole.splits):
                uncut += matrices * form.size
            largest = max(largest, form.size)
            flops += matrices * form.flops
        if size:
            ranks, dtype = run.groups[data] * run.groups[tensor], rule.matrix_dtype(run.config.params_dtype)
            yield _Shared(data, tensor, ranks, size, uncut, largest, flops, dtype.itemsize)
