"""Which dataset item each sample of a run is. It depends on the global sample number, never on the layout."""

from functools import lru_cache

import numpy as np

from megatron.core._base.errors import UserError


def sample_numbers(first: int, count: int, dataset_length: int, *, cyclic: bool, seed: int) -> np.ndarray:
    """Pick the items of `count` global samples from `first` on: in order, or reshuffled for each pass."""
    numbers = np.arange(first, first + count, dtype=np.int64)
    if count and first + count > dataset_length and not (cyclic and dataset_length):
        raise UserError(
            f"The run needs sample {first + count:,} of a dataset that has {dataset_length:,}. Shorten the "
            "run, give each data path a weight so that it repeats, or use --dataloader-type cyclic."
        )
    if cyclic and count:
        passes, places = np.divmod(numbers, dataset_length)
        for number in range(passes[0], passes[-1] + 1):
            numbers[passes == number] = _permutation(dataset_length, seed, number)[places[passes == number]]
    return numbers


@lru_cache(maxsize=4)
def _permutation(length: int, seed: int, pass_number: int) -> np.ndarray:
    # RandomState's stream is frozen, so a resumed run keeps its order under any numpy version.
    return np.random.RandomState([seed, pass_number]).permutation(length)
