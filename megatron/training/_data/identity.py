"""What a checkpoint records of its training data, and how a resume goes on where that left off.

The data is known by content: a checksum of its files, and of a few of its samples by their numbers. If the
samples that a run has used are still the same, none repeats and none is skipped, whatever flags have changed.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core.datasets._samplers import sample_numbers
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.training._agreement import require_agreement
from megatron.training._data import phases, streams
from megatron.training._data.chat import ChatDataset
from megatron.training._data.streams import LEAST_BYTES_OF_A_FILE, members
from megatron.training._flags.args import Args
from megatron.training._messages import log

SAME_FILES = "Give every machine the same files."
_CONTENT_BYTES = 1 << 24
_EVEN_SAMPLES = 16


def _order(dataset: Any) -> str:
    """Identify how each member begins, since the few samples that are compared may miss a small one."""
    digest = hashlib.sha256()
    for member in members(dataset):
        first = streams.of(member).orders[0]
        for index in (first.document_index, first.shuffle_index):
            digest.update(index[:_EVEN_SAMPLES].astype(np.int64).tobytes())
    return digest.hexdigest()[:16]


def content(dataset: Any) -> str:
    """Identify the files of a built-in dataset, in their order and wherever they lie."""
    sources = [member.dataset for member in members(dataset)]
    budget = max(_CONTENT_BYTES // len(sources), LEAST_BYTES_OF_A_FILE)
    sums = [streams.checksum(source, budget) for source in sources]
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


def fingerprint(length: int, files: str, some_samples: Mapping[int, str]) -> str:
    """Describe a dataset, for the ranks to compare, by its `content` and its `samples`."""
    checksum = hashlib.sha256(f"{files} {some_samples}".encode()).hexdigest()[:8]
    return f"{length:,} samples with checksum {checksum}"


def continued(args: Args, train: Any, size: int, of_size: Callable[[int], Any]) -> Any:
    """Return the training data with which the run goes on, and note it for checkpoints. It is a collective.

    `train` was built for `size` samples, and `of_size` builds the same for another number. As in Megatron's
    scripts, some ranks may have None.
    """
    saved, changes = args._resumed.get("data"), args._resumed.get("data_changes", [])
    is_built_in = train is None or all(_is_ours(member) for member in members(train))
    if not all(comm.all_gather_objects(is_built_in, comm.world())):
        _warn_of_unknown_order(args, changes)
        return train
    files, some = ("", {}) if train is None else (content(train), samples(args, train))
    everyones = comm.all_gather_objects(files and fingerprint(len(train), files, some), comm.world())
    own = everyones[comm.rank(comm.world())] or next(filter(None, everyones))
    require_agreement({"the train data": own}, SAME_FILES)
    if all(everyones):
        return _continued(args, train, size, of_size, files, some)
    if saved and saved["sizes"] != [size]:  # All ranks must build them, or none.
        of_size = {earlier: of_size(earlier) for earlier in saved["sizes"]}.__getitem__
    data = refusal = None
    try:
        data = None if train is None else _continued(args, train, size, of_size, files, some)
    except UserError as error:
        refusal = str(error)
    if refusals := list(filter(None, comm.all_gather_objects(refusal, comm.world()))):
        raise UserError(refusals[0])
    return data


def _continued(
    args: Args, train: Any, size: int, of_size: Callable[[int], Any], files: str, some: Mapping[int, str]
) -> Any:
    saved, changes = args._resumed.get("data"), args._resumed.get("data_changes", [])
    names = streams.names(train)
    places = _places(args, saved)
    data, sizes = train, [size]
    if saved is None or (phases.begins_now(args) and not places):
        _warn_of_unknown_order(args, changes)
    elif phases.begins_now(args):
        data = _in_a_new_phase(args, train, size, names, places)
        _say(changes)
    elif files != saved["content"]:
        reason = "The training data has other content, or other weights, than the checkpoint's."
        phase = f"A new mix can begin here with --phase-transition-iterations {args.iteration}."
        _refuse(args, [reason, *changes, phase])
    else:
        is_in_a_later_phase = phases.current(args).iteration > 0
        if is_in_a_later_phase and not streams.obstacles(train, names, places, _is_in_order(args)):
            data = streams.going_on(train, size, names, places)
        else:
            data, sizes = _in_the_earlier_order(args, train, size, of_size, saved)
        if _has_the_used_samples(args, data, saved):
            _say(changes)
            if sizes != [size]:
                log.info("The samples keep the order in which the run began.")
        else:
            data, sizes = train, [size]
            _refuse(args, ["The training samples come in another order than before.", *changes])
    args._recorded["data"] = {
        "content": files,
        "sizes": sizes,
        "order": _order(data),
        "samples": list((some if data is train else samples(args, data)).items()),
        "reading": streams.record(data, names, places, _is_in_order(args)),
    }
    return data


def _is_in_order(args: Args) -> bool:
    return args.dataloader_type == "single"


def _places(args: Args, saved: Mapping[str, Any] | None) -> dict[str, streams.Place]:
    """Find where each data set stood when this phase began. Earlier releases did not record it."""
    if saved is None or "reading" not in saved:
        return {}
    samples_between = phases.current(args).first_sample - phases.of_checkpoint(args).first_sample
    return streams.places(saved["reading"], samples_between)


def _in_a_new_phase(
    args: Args, train: Any, size: int, names: Sequence[str], places: Mapping[str, streams.Place]
) -> Any:
    if obstacles := streams.obstacles(train, names, places, _is_in_order(args)):
        _refuse(args, list(obstacles.values()))
    usable = {name: place for name, place in places.items() if name not in obstacles}
    return streams.going_on(train, size, names, usable)


def _in_the_earlier_order(
    args: Args, train: Any, size: int, of_size: Callable[[int], Any], saved: Mapping[str, Any]
) -> tuple[Any, list[int]]:
    """Return the data that first finishes the checkpoint's order, and the sizes it was built for.

    Megatron's order follows the number of samples asked for.
    """
    sizes = list(saved["sizes"])
    if sizes == [size] or _has_the_used_samples(args, train, saved):
        return train, [size]
    parts = [of_size(earlier) for earlier in sizes]
    if _is_in_order(args) and size > max(map(len, parts)):
        parts, sizes = [*parts, train], [*sizes, size]
    return streams.lengthened(parts), sizes


def _is_ours(dataset: Any) -> bool:
    """Say whether the dataset is built in.

    Another class may draw at random, so that its samples cannot be known again.
    """
    if type(dataset) is ChatDataset:
        return True
    return isinstance(dataset, GPTDataset) and type(dataset).__getitem__ is GPTDataset.__getitem__


def _has_the_used_samples(args: Args, dataset: Any, saved: Mapping[str, Any]) -> bool:
    count = phases.used_samples(args)
    used = {number: digest for number, digest in saved["samples"] if number < count}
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
    if phases.begins_now(args):
        log.warning(
            "The new phase reads its data from the start. It is not known how far each data set has been "
            "read, so one that was in an earlier mix too repeats samples."
        )
    elif changes and args.consumed_train_samples:
        log.warning(
            f"{' '.join(changes)} That can change the order of the data, so the run, which goes on from "
            f"sample {args.consumed_train_samples:,}, may repeat some samples and skip others."
        )
