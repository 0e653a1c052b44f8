"""What a checkpoint records of its training data, and how a resume goes on where that left off.

The data is known by content: a checksum of its files, and of a few of its samples by their numbers. If the
samples that a run has used are still the same, none repeats and none is skipped, whatever flags have changed.
"""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core.datasets._samplers import sample_numbers
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.training._agreement import require_agreement
from megatron.training._flags.args import Args
from megatron.training._messages import log

_CONTENT_BYTES, _LEAST_BYTES_OF_A_FILE = 1 << 24, 1 << 13
_EVEN_SAMPLES = 16


class _Continued:
    """The samples of datasets of growing length. Sample n comes from the first that has as many."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return max(map(len, self.parts))

    def __getitem__(self, number: int) -> Any:
        return next(part for part in self.parts if number < len(part))[number]


def _joined(parts: Sequence[Any]) -> Any:
    """Continue each member of a blend by itself. A longer blend takes from them in the same turns."""
    if not isinstance(parts[-1], BlendedDataset):
        return _Continued(parts)
    blend = copy.copy(max(parts, key=len))
    blend.datasets = [_Continued(same) for same in zip(*(part.datasets for part in parts), strict=True)]
    return blend


def _order(dataset: Any) -> str:
    """Identify how each member begins, since the few samples that are compared may miss a small one."""
    digest = hashlib.sha256()
    for member in members(dataset):
        first = member.parts[0] if isinstance(member, _Continued) else member
        for index in (first.document_index, first.shuffle_index):
            digest.update(index[:_EVEN_SAMPLES].astype(np.int64).tobytes())
    return digest.hexdigest()[:16]


def members(dataset: Any) -> list[Any]:
    return list(dataset.datasets) if isinstance(dataset, BlendedDataset) else [dataset]


def content(dataset: Any) -> str:
    """Identify the files of a built-in dataset, in their order and wherever they lie."""
    sources = [member.dataset for member in members(dataset)]
    budget = max(_CONTENT_BYTES // len(sources), _LEAST_BYTES_OF_A_FILE)
    sums = [source.checksum(budget) if isinstance(source, IndexedDataset) else "" for source in sources]
    weights = [f"{weight:.9g}" for weight in getattr(dataset, "weights", [1])]
    return hashlib.sha256(" ".join([*sums, *weights]).encode()).hexdigest()[:16]


def samples(args: Args, dataset: Any, numbers: Sequence[int] | None = None) -> dict[int, str]:
    """Give a checksum for each of these samples of the run. By default they are spread over the dataset."""
    length = len(dataset)
    if numbers is None:
        early = 2 ** np.arange(length.bit_length()) - 1
        numbers = np.union1d(early, np.arange(0, length, length // _EVEN_SAMPLES + 1)).tolist()
    is_cyclic, found = args.dataloader_type == "cyclic", {}
    for number in numbers:
        try:
            (item,) = sample_numbers(number, 1, length, cyclic=is_cyclic, seed=args.seed).tolist()
            found[number] = hashlib.sha256(dataset[item]["labels"].numpy().tobytes()).hexdigest()[:8]
        except UserError:  # It is reported if a step gets there.
            found[number] = "unreadable"
    return found


def continued(args: Args, train: Any, size: int, of_size: Callable[[int], Any]) -> Any:
    """Return the training data with which the run goes on, and note it for checkpoints. It is a collective.

    `train` was built for `size` samples, and `of_size` builds the same for another number.
    """
    saved, changes = args._resumed.get("data"), args._resumed.get("data_changes", [])
    is_built_in = all(_is_ours(member) for member in members(train))
    if not all(comm.all_gather_objects(is_built_in, comm.world())):
        _warn_of_unknown_order(args, changes)
        return train
    files, sizes = content(train), [size]
    require_agreement({"the checksum of the training data": files}, "Give every machine the same files.")
    if saved is None:
        _warn_of_unknown_order(args, changes)
    elif files != saved["content"]:
        _refuse(
            args, ["The training data has other content, or other weights, than the checkpoint's.", *changes]
        )
    elif not _has_the_used_samples(args, train, saved):
        # Megatron's order follows the number of samples asked for. The earlier order can be finished first.
        parts = [of_size(earlier) for earlier in saved["sizes"]]
        sizes = list(saved["sizes"])
        if args.dataloader_type == "single" and size > max(map(len, parts)):
            parts, sizes = [*parts, train], [*sizes, size]
        if _has_the_used_samples(args, _joined(parts), saved):
            train = _joined(parts)
            _say(changes)
            log.info("The samples keep the order in which the run began.")
        else:
            sizes = [size]
            _refuse(args, ["The training samples come in another order than before.", *changes])
    else:
        _say(changes)
    some = list(samples(args, train).items())
    args._recorded["data"] = {"content": files, "sizes": sizes, "order": _order(train), "samples": some}
    return train


def _is_ours(dataset: Any) -> bool:
    """Another class may draw at random, so that its samples cannot be known again."""
    return isinstance(dataset, GPTDataset) and type(dataset).__getitem__ is GPTDataset.__getitem__


def _has_the_used_samples(args: Args, dataset: Any, saved: Mapping[str, Any]) -> bool:
    used = {number: digest for number, digest in saved["samples"] if number < args.consumed_train_samples}
    return not used or (_order(dataset) == saved["order"] and samples(args, dataset, list(used)) == used)


def _say(changes: Sequence[str]) -> None:
    for change in changes:
        log.info(change)


def _refuse(args: Args, reasons: Sequence[str]) -> None:
    """Raise, unless the user has allowed it."""
    outcome = (
        f"From sample {args.consumed_train_samples:,} on, the run may repeat some samples and skip others."
    )
    if not args.allow_resume_changes:
        way_out = (
            "Give the checkpoint's data and flags; or --allow-resume-changes to go on all the same; or "
            "another --save for a new run."
        )
        raise UserError("\n  ".join([*reasons, outcome, way_out]))
    log.warning(" ".join([*reasons, outcome]))


def _warn_of_unknown_order(args: Args, changes: Sequence[str]) -> None:
    if changes and args.consumed_train_samples:
        log.warning(
            f"{' '.join(changes)} That can change the order of the data, so the run, which goes on from "
            f"sample {args.consumed_train_samples:,}, may repeat some samples and skip others."
        )
