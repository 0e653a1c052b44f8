"""A run's train, valid and test data, as one iterator for each model chunk."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.training._data import identity, phases, validation_sets
from megatron.training._data.failures import Failures
from megatron.training._data.loader import Loader, MicroBatches
from megatron.training._flags.args import Args
from megatron.training._flags.run import validates


@dataclass(frozen=True)
class Split:
    iterators: list[Any]
    """None for a chunk that was given no data."""
    length: int | None
    """None for a script's own iterators."""
    is_whole: bool = False
    """An evaluation reads all of it once."""
    sets: Mapping[str, "Split"] = field(default_factory=dict)
    """By their labels, if it is made of sets that are evaluated apart. It then has no iterators itself."""


def requested_samples(args: Args) -> list[Any]:
    """Give the three sizes as Megatron asks for them, since the order depends on them. None is one epoch."""
    evaluation = args.eval_iters * args.global_batch_size
    validations = (args.train_iters // args.eval_interval if args.eval_interval else 0) + 1
    valid = None if args.full_validation else validations * evaluation
    return [phases.requested_samples(args), valid, evaluation]


def build(
    args: Args, provider: Callable[[list[int]], Any], chunks: int, failures: Failures
) -> list[Split | None]:
    """Build train, valid and test, with None for one that no rank has. It is a collective."""
    sizes, needed = requested_samples(args), _needed_samples(args)
    train, valid, test = provider(sizes)
    longest = max(_lengths(args, train))
    # Megatron's request is too small if earlier batches were larger than the last.
    if needed > max(sizes[0], longest):
        sizes[0] = needed
        train, valid, test = provider(sizes)
    if not args.skip_train:
        phases.enter(args)
        if longest:
            train = identity.continued(args, train, sizes[0], lambda size: provider([size, *sizes[1:]])[0])
    reader = Reader(args, chunks, failures)
    training = reader.split(train, phases.used_samples(args), wrap=False)
    _require_enough(args, training, needed)
    return [training, reader.validation(valid), reader.split(test, 0, wrap=True)]


@dataclass(frozen=True)
class Reader:
    """Makes splits of datasets. Its methods are collectives, and a rank may pass None for a dataset."""

    args: Args
    chunks: int
    failures: Failures

    def split(self, data: Any, first: int, wrap: bool) -> Split | None:
        if not (length := _agreed(_lengths(self.args, data))):
            return None
        if self.args.dataloader_type == "external":
            return Split(data if isinstance(data, list) else [data] * self.chunks, None)
        return Split(self._loaders(data, first, wrap), length)

    def whole(self, data: Any) -> Split | None:
        """Fill up the last micro-batch of all ranks, so that each evaluation ends where the next begins."""
        if not (length := _agreed(_lengths(self.args, data))):
            return None
        if data is not None:
            validation_sets.require_whole(data)
            data = validation_sets.Filled(data, self.args.micro_batch_size * self.args.data_parallel_size)
        return Split(self._loaders(data, 0, wrap=True), length, is_whole=True)

    def validation(self, data: Any) -> Split | None:
        args = self.args
        if not args.multiple_validation_sets:
            return self._validation_set(data)
        if not validates(args):
            return self._validation_set(None)
        if isinstance(data, BlendedDataset):
            raise UserError(
                "--multiple-validation-sets got one blend to validate on. Build the sets with "
                "GPTDatasetConfig(multiple_validation_sets=args.multiple_validation_sets)."
            )
        own = data if isinstance(data, list) else [data]
        count = max(comm.all_gather_objects(len(own), comm.world()))
        datasets = [None] * count if data is None else own
        sets = {}
        for label, dataset in zip(validation_sets.labels(args, count), datasets, strict=True):
            if split := self._validation_set(dataset):
                sets[label] = split
        return Split([], sum(split.length or 0 for split in sets.values()), sets=sets) if sets else None

    def _validation_set(self, data: Any) -> Split | None:
        if not self.args.full_validation:
            return self.split(data, self.args.consumed_valid_samples, wrap=True)
        if split := self.whole(data):
            return split
        raise UserError(
            "--full-validation has no validation data. Give it documents, by --split or --valid-data-path."
        )

    def _loaders(self, data: Any, first: int, wrap: bool) -> list[Any]:
        if data is None:
            return [None] * self.chunks
        args = self.args
        batches = MicroBatches(data, args.micro_batch_size, args.seed, args.dataloader_type == "cyclic", wrap)
        minutes = args.distributed_timeout_minutes
        return [Loader(batches, first, minutes, self.failures) for _ in range(self.chunks)]


def _needed_samples(args: Args) -> int:
    """Say how long the training data must be. Steps before a resume may have had any batch size."""
    if args.skip_train or args.iteration >= args.train_iters or args.dataloader_type != "single":
        return 0
    return phases.needed_samples(args)


def _lengths(args: Args, data: Any) -> list[int]:
    """Gather a dataset's length on each rank, with 0 where it was not built."""
    own = 0
    if data is not None:
        own = 1 if args.dataloader_type == "external" else len(data)
    return comm.all_gather_objects(own, comm.world())


def _agreed(lengths: list[int]) -> int:
    longest = max(lengths)
    for rank, length in enumerate(lengths):
        if 0 < length < longest:
            raise UserError(
                f"The ranks disagree: a dataset has {longest:,} samples on rank {lengths.index(longest)} and "
                f"{length:,} on rank {rank}. Give all the whole dataset, or use --dataloader-type external."
            )
    return longest


def _require_enough(args: Args, train: Split | None, needed: int) -> None:
    if args.skip_train or args.iteration >= args.train_iters:
        return
    if train is None:
        raise UserError("There is no training data; give it a share in --split, or give --train-data-path.")
    if train.length and train.length < needed:
        raise UserError(
            f"The run needs {needed:,} training samples, but the data has {train.length:,}. Shorten the "
            "run, give each data path a weight so that it repeats, or use --dataloader-type cyclic."
        )
