"""Flags that say which samples a run reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megatron.core._base.errors import UserError
from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role
from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split
from megatron.training._flags import paths

if TYPE_CHECKING:
    from megatron.training._flags.args import Args

DEFAULT_SPLIT = "969,30,1"


def sources(c: "Args") -> list[str]:
    """List the flags that were given, of those that each name the data."""
    given = {
        "--data-path": c.data_path,
        "--data-args-path": c.data_args_path,
        "--train/valid/test-data-path": c.train_data_path or c.valid_data_path or c.test_data_path,
        "--mock-data": c.mock_data,
    }
    return [flag for flag, value in given.items() if value]


def _check_sources(c: "Args") -> Iterator[str]:
    if len(given := sources(c)) > 1:
        yield f"{' and '.join(given)} each name the data; keep one."


def _check_split(c: "Args") -> Iterator[str]:
    if c.split is None:
        return
    if c.train_data_path or c.valid_data_path or c.test_data_path:
        yield f"--split {c.split} does not apply to --train/valid/test-data-path; drop it."
    try:
        parse_and_normalize_split(c.split)
    except UserError as error:
        yield str(error)


@dataclass(kw_only=True)
class DataFlags(Config):
    """Data."""

    data_path: list[str] | None = option(
        None,
        "Prefixes of .bin/.idx pairs, each perhaps after a weight.",
        role=Role.DATA_ORDER,
        per_machine=True,
        absolute=paths.blend,
    )
    split: str | None = option(
        None,
        f"Shares of train, valid and test in --data-path. Default: {DEFAULT_SPLIT}.",
        role=Role.DATA_ORDER,
    )
    train_data_path: list[str] | None = option(
        None,
        "Training data, instead of --data-path and --split.",
        role=Role.DATA_ORDER,
        per_machine=True,
        absolute=paths.blend,
    )
    valid_data_path: list[str] | None = option(
        None, "Validation data, likewise.", role=Role.OPERATION, per_machine=True, absolute=paths.blend
    )
    test_data_path: list[str] | None = option(
        None, "Test data, likewise.", role=Role.OPERATION, per_machine=True, absolute=paths.blend
    )
    data_args_path: str | None = option(
        None,
        "A file that holds the words of --data-path.",
        role=Role.DATA_ORDER,
        per_machine=True,
        absolute=paths.plain,
    )
    mock_data: bool = option(False, "Train on a synthetic corpus.", role=Role.DATA_ORDER)
    data_cache_path: str | None = option(
        None,
        "Folder for sample indices. Default: beside the data.",
        role=Role.OPERATION,
        per_machine=True,
        absolute=paths.plain,
    )
    mid_level_dataset_surplus: float = option(
        0.005, "Spare share of samples for each blend member.", role=Role.DATA_ORDER, min=0
    )
    dataloader_type: str = option(
        "single",
        "Read samples in order, reshuffle them on each pass, or use the iterators of your own script.",
        role=Role.DATA_ORDER,
        choices=("single", "cyclic", "external"),
    )
    eod_mask_loss: bool = option(False, "No loss where the input token ends a document.", role=Role.OBJECTIVE)
    reset_position_ids: bool = option(
        False, "Positions restart after each end-of-document token.", role=Role.OBJECTIVE
    )
    reset_attention_mask: bool = option(
        False, "Attention stops at each end-of-document token.", role=Role.OBJECTIVE
    )
    dataloader_inter_document_masking: bool = option(
        False, "Positions and attention restart with each stored sequence.", role=Role.OBJECTIVE
    )
    mmap_bin_files: bool = option(
        True,
        "It has no effect: .bin files are never mapped.",
        role=Role.SPEED,
        flags=("--no-mmap-bin-files",),
    )
    num_dataset_builder_threads: int = option(
        1, "Threads that index the members of a blend.", role=Role.SPEED, min=1
    )

    _rules = (_check_sources, _check_split)
