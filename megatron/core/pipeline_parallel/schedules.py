"""Megatron's entry point for the forward and backward passes of one step."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as TorchDataParallel

from megatron.core import parallel_state
from megatron.core._base.errors import UserError
from megatron.core._base.journal import Journal
from megatron.core._parallel import comm
from megatron.core._step.microbatches import Metrics, Microbatch
from megatron.core._step.timing import timed
from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.pipeline_parallel._choice import schedule_of
from megatron.core.pipeline_parallel._executor import Chunk, Executor
from megatron.core.pipeline_parallel._links import Links, activation_shape
from megatron.core.pipeline_parallel._objective import Objective
from megatron.core.pipeline_parallel._tables import Schedule
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import get_model_config, unwrap_model

__all__ = [
    "forward_backward_no_pipelining",
    "forward_backward_pipelining_with_interleaving",
    "forward_backward_pipelining_without_interleaving",
    "get_forward_backward_func",
]

_NO_PAIRS_FOR_TORCH = (
    "overlap_moe_expert_parallel_comm is off, since torch's DistributedDataParallel expects one pass at a "
    "time; use megatron.core.distributed's."
)


def get_forward_backward_func(
    pp_size: int | None = None, vp_size: int | None = None
) -> Callable[..., list[Any]]:
    """Return the one function for every layout. The pipeline group and the chunks give it its schedule."""
    return _forward_backward


def _forward_backward(
    *,
    forward_step_func: Callable[[Any, Any], tuple[Any, Any]],
    data_iterator: Any,
    model: Any,
    num_microbatches: int,
    seq_length: int,
    micro_batch_size: int,
    decoder_seq_length: int | None = None,
    forward_only: bool = False,
    collect_non_loss_data: bool = False,
    first_val_step: bool | None = None,
    pg_collection: ProcessGroupCollection | None = None,
    first_sample: int | Tensor | None = None,
    metrics: list[Metrics] | None = None,
    admits: Callable[[int], bool] = lambda microbatch: True,
    **others: Any,
) -> list[Any]:
    """Run `num_microbatches` and accumulate gradients. Return the reports on the last stage, else [].

    `model` and `data_iterator` are lists if a rank has several chunks. `first_sample` is the global number of
    the step's first sample, from which dropout masks follow. `metrics` gains one dict for each micro-batch,
    with what this rank's routers reported. `forward_only` runs under `torch.no_grad`. To give a step up,
    `admits` refuses the micro-batches from some number on, which must be the same on all ranks.
    """
    models = list(model) if isinstance(model, list | tuple) else [model]
    config = get_model_config(models[0])
    groups = pg_collection or _groups_of(models[0])
    schedule = schedule_of(config, comm.size(groups.pp), len(models), num_microbatches, bool(forward_only))
    if schedule.paired and isinstance(models[0], TorchDataParallel):
        warnings.warn(_NO_PAIRS_FOR_TORCH, stacklevel=2)
        schedule = schedule._replace(paired=False)
    _check_arguments(config, schedule, collect_non_loss_data, others)
    chunks = _chunks(config, models, data_iterator)
    parameters = (parameter for chunk in models for parameter in chunk.parameters())
    device = next((parameter.device for parameter in parameters), comm.device(groups.pp))
    objective = Objective(config, groups, num_microbatches, device)
    aux_loss_scale = None if forward_only else objective.aux_loss_scale()
    reported: list[Journal] = [Journal() for _ in range(num_microbatches)]

    def microbatch(index: int) -> Microbatch:
        place = index * comm.size(groups.dp) + comm.rank(groups.dp)
        start = None if first_sample is None else first_sample + place * micro_batch_size
        return Microbatch(start, aux_loss_scale, metrics=reported[index])

    if decoder_seq_length and schedule.chunks == 1:  # Megatron's interleaved schedule passes it over.
        seq_length = decoder_seq_length
    shape = activation_shape(config, groups, seq_length, micro_batch_size)
    links = Links(config, groups.pp, schedule, shape)
    executor = Executor(
        config, schedule, chunks, forward_step_func, microbatch, links, objective, collect_non_loss_data
    )
    with timed(config.timers, "forward-backward", 1):
        reports = executor.run(comm.rank(groups.pp), admits)
        if config.finalize_model_grads_func is not None and not forward_only and admits(num_microbatches - 1):
            config.finalize_model_grads_func(models, objective.tokens)
    if metrics is not None:
        metrics += map(dict, reported)
    return reports


# Megatron has a function for each schedule.
forward_backward_no_pipelining = _forward_backward
forward_backward_pipelining_without_interleaving = _forward_backward
forward_backward_pipelining_with_interleaving = _forward_backward


def _groups_of(model: Any) -> ProcessGroupCollection:
    own = getattr(model, "pg_collection", None) or getattr(unwrap_model(model), "pg_collection", None)
    return own or parallel_state.default_groups()


def _check_arguments(
    config: ModelParallelConfig, schedule: Schedule, collect_non_loss_data: bool, others: dict[str, Any]
) -> None:
    if refused := [name for name, value in others.items() if value is not None and value is not False]:
        raise UserError(f"The forward-backward function does not support {', '.join(refused)}; leave it out.")
    if schedule.microbatches < 1:
        raise UserError(f"num_microbatches is {schedule.microbatches}; a step needs at least 1.")
    if collect_non_loss_data and not schedule.forward_only:
        raise UserError("collect_non_loss_data leaves no loss to backpropagate; set forward_only=True.")
    if schedule.chunks > 1 and schedule.ranks == 1:
        raise UserError(
            f"{schedule.chunks} model chunks need a pipeline of at least 2 ranks; pass one model."
        )
    if (wanted := config.virtual_pipeline_model_parallel_size) not in (None, schedule.chunks):
        raise UserError(
            f"The config has virtual_pipeline_model_parallel_size={wanted}, but model has {schedule.chunks} "
            "chunks; pass a list with one chunk for each virtual stage."
        )


def _chunks(config: ModelParallelConfig, models: list[Any], data_iterator: Any) -> list[Chunk]:
    if data_iterator is None:
        data_iterator = [None] * len(models)
    iterators = data_iterator if isinstance(data_iterator, list | tuple) else [data_iterator]
    no_syncs = config.no_sync_func or [getattr(model, "no_sync", nullcontext) for model in models]
    if callable(no_syncs):
        no_syncs = [no_syncs] * len(models)
    for name, given in (("data_iterator", iterators), ("config.no_sync_func", no_syncs)):
        if len(given) != len(models):
            raise UserError(
                f"{name} has {len(given)} entries for {len(models)} model chunks; give a list with one each."
            )
    return [
        Chunk(model, iterator, no_sync)
        for model, iterator, no_sync in zip(models, iterators, no_syncs, strict=True)
    ]
