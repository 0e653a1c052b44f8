"""Which token files to read, in what proportions, and how to split them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from math import inf
from typing import Any

from megatron.core._base.errors import ConfigError, UserError
from megatron.core.datasets.utils import normalize

__all__ = ["BlendedMegatronDatasetConfig", "parse_and_normalize_split"]

_Blend = tuple[list[str], list[float] | None]


@dataclass
class BlendedMegatronDatasetConfig:
    """Says which token files to read, in what shares, and how to split them. With none, data is mocked."""

    random_seed: int
    sequence_length: int
    blend: _Blend | None = None
    """Prefixes and their weights, cut into train, valid and test by `split`. No weights: one epoch each."""
    blend_per_split: list[_Blend | None] | None = None
    """Instead of `blend` and `split`, a blend or None for each of train, valid and test."""
    split: str | None = None
    split_matrix: list[tuple[float, float] | None] | None = field(init=False, default=None)
    """The fractions of a file's sequences at which each part begins and ends."""
    num_dataset_builder_threads: int = 1
    path_to_cache: str | None = None
    """Folder for sample indices. The default is `<prefix>/cache/GPTDataset_indices`."""
    mmap_bin_files: bool = True
    mock: bool = field(init=False, default=False)
    tokenizer: Any = None
    """Anything with `eod`. Its `vocab_size` is used if it has one."""
    mid_level_dataset_surplus: float = 0.005
    """Spare samples that each member of a weighted blend is built with, as a fraction."""
    full_validation: bool = False
    """The valid split holds all of its tokens once, in the order of the files, whatever the weights."""
    multiple_validation_sets: bool = False
    """The valid split is a list, with a dataset for each prefix."""

    def __post_init__(self) -> None:
        problems = list(self._problems())
        self.mock = not self.blend and not any(self.blend_per_split or [])
        if self.mock:
            self.split = "1,1,1"
        if self.split is not None:
            try:
                edges = accumulate(parse_and_normalize_split(self.split), initial=0.0)
                self.split_matrix = [(begin, end) if end > begin else None for begin, end in pairwise(edges)]
            except UserError as error:
                problems.append(str(error))
        if problems:
            raise ConfigError(problems)

    def _problems(self) -> Iterator[str]:
        if not 0 <= self.random_seed < 2**32:
            yield f"--seed {self.random_seed} cannot order the data; it must be from 0 to {2**32 - 1}."
        if self.sequence_length < 1:
            yield f"--seq-length {self.sequence_length} is out of range; it must be at least 1."
        per_split = self.blend_per_split or []
        if any(per_split) and (self.blend or self.split is not None):
            yield "--train-data-path, --valid-data-path and --test-data-path exclude --data-path and --split."
        if per_split and len(per_split) != 3:
            yield f"blend_per_split has {len(per_split)} entries; give one each for train, valid and test."
        if self.blend and self.split is None:
            yield "--data-path needs --split, the shares of train, valid and test, such as 969,30,1."
        for prefixes, weights in filter(None, [self.blend, *per_split]):
            if not prefixes:
                yield "A list of data paths is empty; give at least one prefix."
            elif weights is not None:
                are_positive = all(0 < weight < inf for weight in weights)
                if len(weights) != len(prefixes) or not are_positive:
                    yield (
                        f"The data paths {prefixes} have the weights {weights}; "
                        "give each one positive weight."
                    )


def parse_and_normalize_split(split: str) -> list[float]:
    """Read the train, valid and test shares of a string such as "969,30,1", scaled to add up to 1."""
    try:
        shares = [float(word) for word in re.findall(r"""[^\s,/:;'"\\()\[\]]+""", split)]
    except ValueError:
        shares = []
    if len(shares) > 3 or not any(shares) or not all(0 <= share < inf for share in shares):
        raise UserError(
            f"--split {split} is not one to three shares of train, valid and test, like 969,30,1."
        )
    return normalize(shares + [0.0] * (3 - len(shares)))
