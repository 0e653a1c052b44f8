"""A bounded number of tokens, spread evenly over each data set."""

from collections.abc import Iterator, Sequence
from math import isfinite
from typing import NamedTuple

import numpy as np

from megatron._report.study import DataSet
from megatron.core._base.errors import UserError
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import get_blend_from_list, normalize

_MOST_DATA_SETS = 1024


class Sample(NamedTuple):
    data_set: int
    ids: np.ndarray
    begins_sequence: np.ndarray
    """True for the first token of each stored sequence."""


class Data(NamedTuple):
    sets: list[DataSet]
    samples: list[Sample]


def read(words: Sequence[str], max_tokens: int, length: int, vocab_size: int) -> Data:
    """Read the sets of `--data-path`, which share `max_tokens` by their weights or equally."""
    prefixes, weights = get_blend_from_list(words) or ([], None)
    if len(prefixes) > _MOST_DATA_SETS:
        raise UserError(
            f"--data-path names {len(prefixes):,} data sets, and the limit is {_MOST_DATA_SETS:,}; give "
            "a few of each kind."
        )
    if weights and not all(isfinite(weight) and weight > 0 for weight in weights):
        raise UserError("Each weight in --data-path must be a number above 0.")
    data = Data([], [])
    for number, share in enumerate(normalize(weights or [1] * len(prefixes))):
        prefix, budget = prefixes[number], int(round(share * max_tokens, 6))
        if not budget:
            raise UserError(f"--max-tokens {max_tokens} leaves no token for {prefix}; raise it.")
        source = IndexedDataset(prefix)
        offsets = np.concatenate([[0], np.cumsum(source.sequence_lengths, dtype=np.int64)])
        if not (total := int(offsets[-1])):
            raise UserError(f"Dataset {prefix} holds no tokens; drop it, or preprocess it again.")
        own = [_sample(source, offsets, span, number) for span in _spans(total, budget, length)]
        _require_known_ids(own, prefix, vocab_size)
        data.samples.extend(own)
        data.sets.append(DataSet(prefix, sum(len(sample.ids) for sample in own), total))
    return data


def _spans(total: int, budget: int, length: int) -> Iterator[range]:
    """Cut the stream of tokens into samples. If they are too many, take the middle one of each equal part."""
    if total <= budget:
        yield from (range(start, min(start + length, total)) for start in range(0, total, length))
        return
    length = min(length, budget)
    present, wanted = total // length, budget // length
    for part in range(wanted):
        start = (2 * part + 1) * present // (2 * wanted) * length
        yield range(start, start + length)


def _sample(source: IndexedDataset, offsets: np.ndarray, span: range, data_set: int) -> Sample:
    """Read the tokens of `span`. `offsets` has the place of each sequence in the stream."""
    first, last = np.searchsorted(offsets, [span.start, span.stop - 1], "right") - 1
    sample = Sample(data_set, np.empty(len(span), np.int64), np.zeros(len(span), bool))
    for sequence in range(first, last + 1):
        start, stop = max(offsets[sequence], span.start), min(offsets[sequence + 1], span.stop)
        ids = source.get(sequence, start - offsets[sequence], stop - start)
        sample.ids[start - span.start : stop - span.start] = ids
        sample.begins_sequence[start - span.start] = True
    return sample


def _require_known_ids(samples: Sequence[Sample], prefix: str, vocab_size: int) -> None:
    for sample in samples:
        if len(unknown := sample.ids[(sample.ids < 0) | (sample.ids >= vocab_size)]):
            raise UserError(
                f"Dataset {prefix} holds token id {unknown[0]}, outside the model's vocabulary of "
                f"{vocab_size:,}. Preprocess it with the checkpoint's tokenizer."
            )
