"""A run's train, valid and test data, as one iterator for each model chunk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.training._data import identity
from megatron.training._data.failures import Failures
from megatron.training._data.loader import Loader, MicroBatches
from megatron.training._flags import schedules
from megatron.training._flags.args import Args


@dataclass(frozen=True)
class Split:
    iterators: list[Any]
    """None for a chunk that was given no data."""
    length: int | None
    """None for a script's own iterators."""


def requested_samples(args: Args) -> list[int]:
    """As Megatron asks for them, since the sample order depends on these numbers."""
    evaluation = args.eval_iters * args.global_batch_size
    validations = (args.train_iters // args.eval_interval if args.eval_interval else 0) + 1
    train = args.train_samples or args.train_iters * args.global_batch_size
    return [train, validations * evaluation, evaluation]


def build(
    args: Args, provider: Callable[[list[int]], Any], chunks: int, failures: Failures
) -> list[Split | None]:
    """Train, valid and test; None for one that no rank has. A collective."""
    is_external, sizes = args.dataloader_type == "external", requested_samples(args)
    datasets = list(provider(sizes))
    lengths = _lengths(datasets, is_external)
    # Megatron's request is too small if earlier batches were larger than the last.
    if (needed := _needed_samples(args)) > max(sizes[0], lengths[0]):
        sizes[0] = needed
        datasets = list(provider(sizes))
        lengths = _lengths(datasets, is_external)
    if lengths[0] and not args.skip_train:
        datasets[0] = identity.continued(
            args, datasets[0], sizes[0], lambda size: provider([size, *sizes[1:]])[0]
        )
        lengths = _lengths(datasets, is_external)
    _require_enough(args, lengths[0], needed)
    starts = args.consumed_train_samples, args.consumed_valid_samples, 0

    def iterators(data: Any, first: int, wrap: bool) -> list[Any]:
        if data is None or is_external:
            return data if isinstance(data, list) else [data] * chunks
        cyclic = args.dataloader_type == "cyclic"
        batches = MicroBatches(data, args.micro_batch_size, args.seed, cyclic, wrap)
        return [Loader(batches, first, args.distributed_timeout_minutes, failures) for _ in range(chunks)]

    return [
        Split(iterators(data, first, index > 0), None if is_external else length) if length else None
        for index, (data, first, length) in enumerate(zip(datasets, starts, lengths, strict=True))
    ]


def _needed_samples(args: Args) -> int:
    """How long the training data must be. Steps before a resume may have had any batch size."""
    steps = args.train_iters - args.iteration
    if args.skip_train or steps <= 0 or args.dataloader_type != "single":
        return 0
    return schedules.batch_schedule(args).samples_for(steps, args.consumed_train_samples)


def _lengths(datasets: list[Any], is_external: bool) -> list[int]:
    own = [0 if data is None else 1 if is_external else len(data) for data in datasets]
    return [_agreed(column) for column in zip(*comm.all_gather_objects(own, comm.world()), strict=True)]


def _agreed(lengths: tuple[int, ...]) -> int:
    """Of one split on each rank, with 0 where it was not built."""
    longest = max(lengths)
    for rank, length in enumerate(lengths):
        if 0 < length < longest:
            raise UserError(
                f"The ranks disagree: a dataset has {longest:,} samples on rank {lengths.index(longest)} and "
                f"{length:,} on rank {rank}. Give all the whole dataset, or use --dataloader-type external."
            )
    return longest


def _require_enough(args: Args, length: int, needed: int) -> None:
    if args.skip_train or args.iteration >= args.train_iters:
        return
    if not length:
        raise UserError("There is no training data; give it a share in --split, or give --train-data-path.")
    if length < needed:
        raise UserError(
            f"The run needs {needed:,} training samples, but the data has {length:,}. Shorten the run, give "
            "each data path a weight so that it repeats, or use --dataloader-type cyclic."
        )
