"""The base class of the datasets that `BlendedMegatronDatasetBuilder` builds."""

from typing import Any

import numpy as np
import torch

from megatron.core._base.errors import UserError
from megatron.core.datasets.utils import Split

__all__ = ["LowLevelDataset", "MegatronDataset"]

LowLevelDataset = Any
"""Whatever `build_low_level_dataset` opens, such as an `IndexedDataset`."""


class MegatronDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Is the base of datasets that cut samples out of a low-level dataset, such as an `IndexedDataset`.

    It holds at least `num_samples` samples (None: one epoch), from the items `indices`.

    A subclass defines `build_low_level_dataset`, `__len__` and `__getitem__`.
    """

    def __init__(
        self,
        dataset: LowLevelDataset,
        dataset_path: str | None,
        indices: np.ndarray,
        num_samples: int | None,
        index_split: Split,
        config: Any,
    ) -> None:
        self.dataset, self.dataset_path, self.indices = dataset, dataset_path, indices
        self.num_samples, self.index_split, self.config = num_samples, index_split, config

    @staticmethod
    def build_low_level_dataset(dataset_path: str, config: Any) -> LowLevelDataset:
        """Open the data at one path of the blend."""
        raise UserError("A subclass of MegatronDataset must define build_low_level_dataset(path, config).")

    @staticmethod
    def numel_low_level_dataset(low_level_dataset: LowLevelDataset) -> int:
        """Count the items that the splits share out."""
        return len(low_level_dataset)
