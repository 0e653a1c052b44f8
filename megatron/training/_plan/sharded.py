"""The buckets of a run with sharded gradients or weights, and what they send and hold in the passes."""

from itertools import groupby

from megatron.core.distributed.distributed_data_parallel_config import Sharded
from megatron.core.transformer._costs.cost import Cost, Work, total, transfer
from megatron.core.transformer._costs.pieces import exchanged, summed
from megatron.core.transformer._recompute import layer_runs
from megatron.training._flags.sharded_weights import in_effect
from megatron.training._plan.run import Chunk, Run
from megatron.training._plan.weights import Bucket, Weight, fill_buckets

_EMBEDDING, _OUTPUT = -1, -2
"""Units. The layers are numbered from 0, with those of multi-token prediction last."""


def is_sharded(run: Run) -> bool:
    return in_effect(run.args) >= Sharded.GRADIENTS


def frees_weights(run: Run) -> bool:
    return in_effect(run.args) is Sharded.WEIGHTS


def buckets(run: Run, chunk: Chunk) -> list[Bucket]:
    """List them for any run, sharded or not."""
    if not is_sharded(run):
        return run.buckets(chunk)
    weights, owners = run.weights(chunk), (run.groups["dp_cp"], run.groups["expt_dp"])
    places = zip(weights, _units(run, chunk, weights), strict=True)
    units = [unit if owners[weight.is_expert] > 1 else None for weight, unit in places]
    return list(fill_buckets(weights, run.bucket_size, owners, units))


def _units(run: Run, chunk: Chunk, weights: list[Weight]) -> list[int | None]:
    """Give the unit of each of the chunk's weights. The last norm is in none."""
    units: list[int | None] = [_EMBEDDING for _ in run.inventory.of_embedding if run.embeds(chunk)]
    for number, kind in enumerate(chunk.layers):
        units += [number] * len(run.layer_weights(kind))
    if chunk.is_last:
        output: list[int | None] = [_OUTPUT] if _output_unit(run, chunk) == _OUTPUT else []
        further, depths = len(run.inventory.of_further_tokens), run.config.mtp_num_layers or 0
        units += [None] * (len(weights) - len(units) - further - len(output))
        units += [len(chunk.layers) + index * depths // further for index in range(further)]
        units += output
    return units


def _output_unit(run: Run, chunk: Chunk) -> int:
    is_shared = run.embeds(chunk) and not run.config.untie_embeddings_and_output_weights
    return _EMBEDDING if is_shared else _OUTPUT


def _calls(run: Run, chunk: Chunk) -> list[list[Bucket]]:
    """List the buckets of each unit that a forward pass calls. A unit is the same list each time."""
    order = [_EMBEDDING] if chunk.is_first else []
    order += range(len(chunk.layers))
    if chunk.is_last:
        for depth in range(run.config.mtp_num_layers or 0):
            order += [_EMBEDDING, len(chunk.layers) + depth, _output_unit(run, chunk)]
        order.append(_output_unit(run, chunk))
    by_unit: dict[int, list[Bucket]] = {}
    for bucket in buckets(run, chunk):
        if bucket.unit is not None:
            by_unit.setdefault(bucket.unit, []).append(bucket)
    return [by_unit[unit] for unit in order if unit in by_unit]


def passes(run: Run, chunk: Chunk) -> Cost:
    """Count what one micro-batch gathers and reduces.

    A unit that is called twice in a row is gathered once.
    """
    if not is_sharded(run):
        return Cost()
    calls = _calls(run, chunk)
    gathered = [next(same) for _, same in groupby(calls, id)] if frees_weights(run) else []
    gathers = total(*(_moved(run, bucket, run.width) for unit in gathered for bucket in unit))
    reductions = total(*(_moved(run, bucket, _reduced_width(run)) for unit in calls for bucket in unit))
    again = (_moved(run, bucket, run.width) for span in _recomputed(run, chunk) for bucket in span)
    return transfer(gathers, total(gathers, reductions, *again))


def _recomputed(run: Run, chunk: Chunk) -> list[list[Bucket]]:
    """List what each recomputed run of layers gathers and holds, beside the two that backward has."""
    spans = [span[:-2] for span, is_recomputed in layer_runs(run.config, len(chunk.layers)) if is_recomputed]
    of_chunk = buckets(run, chunk) if frees_weights(run) and any(spans) else []
    return [[bucket for bucket in of_chunk if bucket.unit in span] for span in spans]


def at_step_end(run: Run, chunks: tuple[Chunk, ...]) -> Work:
    """Count what is sent for buckets of no unit, weights that stay whole, and owned partial gradients."""
    works, of_stage = [], [bucket for chunk in chunks for bucket in buckets(run, chunk)]
    for bucket in of_stage:
        if bucket.unit is None:
            works.append(_moved(run, bucket, _reduced_width(run) + run.width))
        elif not frees_weights(run):
            works.append(_moved(run, bucket, run.width))
    for group in ("tp", "expt_tp", "embd"):
        size = sum(bucket.owned_partial[group] for bucket in of_stage)
        works.append(summed(run.scenario, group, size * run.grad_width))
    return total(*works)


def gathered_bytes(run: Run, chunks: tuple[Chunk, ...], is_paired: bool) -> int:
    """Count the most bytes of whole weights and gradients that the passes hold.

    Backward holds the weights of a unit and the next, and the gradients of that unit and the one before.

    A forward pass that is paired with it holds two more units' weights.
    """
    if not is_sharded(run):
        return 0
    width = run.width if frees_weights(run) else 0
    backward = forward = 0
    for chunk in chunks:
        sizes = [0, *(sum(bucket.size for bucket in unit) for unit in _calls(run, chunk)), 0]
        for earlier, own, later in zip(sizes, sizes[1:], sizes[2:], strict=False):
            backward = max(backward, (earlier + own) * width + (own + later) * run.grad_width)
            forward = max(forward, (earlier + own) * width)
    spans = (span for chunk in chunks for span in _recomputed(run, chunk))
    recomputed = max((sum(bucket.size for bucket in span) for span in spans), default=0) * width
    return backward + recomputed + (forward if is_paired else 0)


def _moved(run: Run, bucket: Bucket, width: int) -> Work:
    return exchanged(run.scenario, bucket.group, bucket.size * width)


def _reduced_width(run: Run) -> int:
    """Give the bytes sent for each element of a gradient. gloo makes an all-reduce of a reduce-scatter."""
    return run.grad_width * (2 if run.device.is_cpu else 1)
