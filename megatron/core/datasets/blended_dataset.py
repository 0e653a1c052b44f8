"""Several datasets interleaved in fixed proportions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from megatron.core._base.errors import UserError
from megatron.core.datasets._cache import cached, default_folder
from megatron.core.datasets._native import index_helpers
from megatron.core.datasets.blended_megatron_dataset_config import BlendedMegatronDatasetConfig
from megatron.core.datasets.utils import normalize

__all__ = ["BlendedDataset"]


class BlendedDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Holds `size` items, each the next one of the dataset that is furthest behind its weight.

    Item i is item `dataset_sample_index[i]` of dataset `dataset_index[i]`. With no size, the weights are the
    numbers of items to take. Dataset d gives `counts[d]` items, and may give `limits[d]`.
    """

    def __init__(
        self,
        datasets: Sequence[Any],
        weights: Sequence[float],
        size: int | None,
        config: BlendedMegatronDatasetConfig,
    ) -> None:
        self.datasets, self.size, self.config = datasets, size, config
        self.shares = normalize(weights)
        self.weights = list(weights) if size is None else self.shares
        self.split = datasets[0].index_split
        total = int(sum(weights)) if size is None else size
        lengths = [len(dataset) for dataset in datasets]
        # Weights that count items are also limits: a dataset that has given them all drops out.
        counts_items = size is None or (list(weights) == lengths and size <= sum(lengths))
        self.limits = limits = np.array(weights if counts_items else [total] * len(datasets), np.int64)
        self.dataset_index, self.dataset_sample_index, self.counts = cached(
            config.path_to_cache or default_folder(getattr(datasets[0], "dataset_path", None)),
            f"BlendedDataset-{self.split.name}",
            {"weights": list(map(float, self.shares)), "limits": limits.tolist(), "size": int(total)},
            12 * int(total),
            lambda: index_helpers().blend_order(np.array(self.shares), limits, total),
        )
        for dataset, taken in zip(datasets, self.counts, strict=True):
            if taken > len(dataset):
                raise UserError(
                    f"The {self.split.name} blend takes {taken} samples from {dataset.dataset_path}, which "
                    f"was built with {len(dataset)}. Raise --mid-level-dataset-surplus, now "
                    f"{config.mid_level_dataset_surplus}."
                )

    def __len__(self) -> int:
        return len(self.dataset_index)

    def __getitem__(self, idx: int) -> dict[str, Any]:
        """Return the member's sample, with the member's number as `dataset_id`."""
        member = int(self.dataset_index[idx])
        return {
            "dataset_id": torch.tensor(member),
            **self.datasets[member][int(self.dataset_sample_index[idx])],
        }
