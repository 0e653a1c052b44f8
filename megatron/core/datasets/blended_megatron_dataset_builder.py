"""From a config to the train, valid and test datasets."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from math import ceil
from typing import Any

import numpy as np

from megatron.core._base.errors import UserError
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.blended_megatron_dataset_config import BlendedMegatronDatasetConfig
from megatron.core.datasets.utils import Split, normalize

__all__ = ["BlendedMegatronDatasetBuilder"]


class BlendedMegatronDatasetBuilder:
    """Builds datasets of class `cls` with at least `sizes` samples (None: one epoch) for the three splits.

    It makes no collective: the first rank to need an index builds it, and the others find it in the cache.
    """

    def __init__(
        self,
        cls: Any,
        sizes: Sequence[int | None],
        is_built_on_rank: Callable[[], bool],
        config: BlendedMegatronDatasetConfig,
    ) -> None:
        self.cls = cls
        self.sizes = sizes
        self.is_built_on_rank = is_built_on_rank
        self.config = config

    def build(self) -> list[Any]:
        """Build train, valid and test. A split without a share is None, as is an empty valid or test one."""
        if not self.is_built_on_rank():
            return [None] * len(Split)
        open_source = cache(lambda prefix: self.cls.build_low_level_dataset(prefix, self.config))
        return [self._build_split(split, open_source) for split in Split]

    def _build_split(self, split: Split, open_source: Callable[[str | None], Any]) -> Any:
        config, size = self.config, self.sizes[split.value]
        span = config.split_matrix[split.value] if config.split_matrix else (0.0, 1.0)
        own_blend = config.blend_per_split[split.value] if config.blend_per_split else None
        blend: Any = config.blend or own_blend
        if config.mock:
            blend = [None], None
        if span is None or not blend:
            return None
        prefixes, weights = blend
        are_apart = split is Split.valid and config.multiple_validation_sets
        if split is Split.valid and config.full_validation:
            size, weights = None, None
        if are_apart:
            weights = None
        sizes = [size if len(prefixes) == 1 or are_apart else None] * len(prefixes)
        if weights is not None:
            if size is None:
                raise UserError(f"A weighted blend needs a number of {split.name} samples in `sizes`.")
            weights = normalize(weights)
            shares = [ceil(size * weight) for weight in weights]
            sizes = [ceil(share * (1 + config.mid_level_dataset_surplus)) for share in shares]

        sources = [open_source(prefix) for prefix in prefixes]
        count_items = getattr(self.cls, "numel_low_level_dataset", len)
        longest = max(map(count_items, sources))
        numbers = np.arange(longest, dtype=np.int32 if longest < 2**31 else np.int64)  # The members share it.

        def build_member(prefix: str | None, source: Any, samples: int | None) -> Any:
            begin, end = (round(fraction * count_items(source)) for fraction in span)
            return self.cls(source, prefix, numbers[begin:end], samples, split, config)

        with ThreadPoolExecutor(config.num_dataset_builder_threads) as threads:
            members = list(threads.map(build_member, prefixes, sources, sizes))
        lengths = [len(member) for member in members]
        if are_apart:
            if not all(lengths):
                raise UserError(self._too_small(members[lengths.index(0)], split))
            return members
        if not any(lengths) and (split is not Split.train or size == 0):
            return None
        if not any(lengths) or (weights is not None and size and not all(lengths)):
            raise UserError(self._too_small(members[lengths.index(0)], split))
        if weights is not None:
            return BlendedDataset(members, weights, sum(shares), config)
        if len(members) == 1:
            return members[0]
        return BlendedDataset(members, lengths, None if size is None else min(size, sum(lengths)), config)

    def _too_small(self, member: Any, split: Split) -> str:
        spans = self.config.split_matrix
        share = f" under --split {self.config.split}" if spans and spans[split.value] != (0, 1) else ""
        need = f"too few for one sample of --seq-length {self.config.sequence_length}"
        if split is Split.valid and self.config.full_validation:
            need = "with no token to predict"
        return (
            f"The {split.name} part of {member.dataset_path} has {len(member.indices)} of its "
            f"{len(member.dataset)} sequences{share}, {need}. "
            f"Add documents{' or give it a larger share' if share else ''}."
        )
