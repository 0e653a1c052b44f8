"""The dataset of `--sft`: whole conversations, packed into rows, with loss on the assistant's tokens."""

import os
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from megatron.core._base.errors import UserError
from megatron.core.datasets._cache import cached, fingerprint
from megatron.core.datasets._corpus import files
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split
from megatron.training._data import conversations
from megatron.training._data.conversations import Conversations
from megatron.training._flags.args import Args
from megatron.training._messages import log

_OPEN_ROWS = 64
"""Among which a conversation takes the fullest that has room for it."""


@dataclass
class ChatDatasetConfig(GPTDatasetConfig):
    """Keeps the cache beside the first data path, unless it is given a place."""

    def __post_init__(self) -> None:
        super().__post_init__()
        blends = [blend for blend in (self.blend, *(self.blend_per_split or [])) if blend]
        if blends and not self.path_to_cache:
            first = Path(os.path.abspath(blends[0][0][0]))
            beside = next(folder for folder in first.parents if os.path.isdir(folder))  # It may be a pattern.
            # Hidden, so that it is not taken for data when that folder is read as a corpus.
            self.path_to_cache = str(beside / ".cache" / "megatron-chat")


class ChatDataset(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Packs the conversations `indexed_indices` into at least `num_samples` rows (None: one epoch).

    `document_index` lists the conversations of all rows, and row j begins at `sample_index[j]` in it. Item i
    is row `shuffle_index[i]`. Each epoch is shuffled and packed by itself, so a longer run only adds items.
    """

    def __init__(
        self,
        indexed_dataset: Conversations,
        dataset_path: str,
        indexed_indices: np.ndarray,
        num_samples: int | None,
        index_split: Split,
        config: ChatDatasetConfig,
    ) -> None:
        self.dataset, self.dataset_path, self.indices = indexed_dataset, dataset_path, indexed_indices
        self.num_samples, self.index_split, self.config = num_samples, index_split, config
        self._positions, _ = _fitted(indexed_dataset, config)
        positions = self._positions[self.indices]
        epochs = int(num_samples or 0) * config.sequence_length // max(int(positions.sum(dtype=np.int64)), 1)
        self.document_index, self.sample_index, self.shuffle_index = cached(
            config.path_to_cache,
            f"ChatDataset-{index_split.name}",
            {
                "conversations": fingerprint(self.indices),
                "positions": fingerprint(positions),
                "samples": num_samples and int(num_samples),
                "sequence length": int(config.sequence_length),
                "seed": int(config.random_seed),
            },
            (epochs + 1) * 20 * len(positions),
            lambda: self._build_indices(self.indices[positions > 0]),
        )

    @staticmethod
    def build_low_level_dataset(dataset_path: str, config: ChatDatasetConfig) -> Conversations:
        assert config.path_to_cache is not None
        cache, length = Path(config.path_to_cache), config.sequence_length
        source = conversations.tokenized(dataset_path, config.tokenizer.chat_template(), cache)
        positions, (too_long, lost_tokens) = _fitted(source, config)
        if not too_long:
            return source
        longest = f"The longest has {source.sequence_lengths.max():,} tokens: {source.longest_at}."
        if not positions.any():
            raise UserError(
                f"No conversation of {dataset_path} reaches a token of the assistant within --seq-length "
                f"{length}; raise it. {longest}"
            )
        log.warning(
            f"{too_long:,} of the {len(source):,} conversations of {dataset_path} are longer than "
            f"--seq-length {length} and are truncated, which loses {lost_tokens:,} tokens of the assistant "
            f"and leaves {np.count_nonzero(positions == 0):,} conversations with none. {longest}"
        )
        return source

    def _build_indices(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        config, wanted = self.config, max(int(self.num_samples or 0), 1)
        documents, counts, order = [numbers[:0]], [np.zeros(1, np.int64)], [np.empty(0, np.int64)]
        rows = 0
        for epoch in range(wanted if len(numbers) else 0):  # Each gives at least one row.
            random = np.random.RandomState([config.random_seed, epoch])
            shuffled = random.permutation(numbers)
            row_of = _pack(self._positions[shuffled], config.sequence_length)
            documents.append(shuffled[np.argsort(row_of, kind="stable")])
            counts.append(np.bincount(row_of))
            order.append(rows + random.permutation(len(counts[-1])))
            rows += len(counts[-1])
            if rows >= wanted:
                break
        return np.concatenate(documents), np.concatenate(counts).cumsum(), np.concatenate(order)

    def __len__(self) -> int:
        return len(self.shuffle_index)

    def __getitem__(self, idx: int) -> dict[str, torch.Tensor]:
        """Return what `GPTDataset` does, `padding_mask` and `positions_left`, all [s]."""
        length, row = self.config.sequence_length, int(self.shuffle_index[idx])
        tokens, labels, starts, positions_left = np.zeros((4, length), np.int64)
        loss_mask, is_padding = np.zeros(length, np.float32), np.ones(length, bool)
        start = 0
        for number in self.document_index[self.sample_index[row] : self.sample_index[row + 1]]:
            count = int(self._positions[number])
            ids, is_assistants = self.dataset.tokens(number, count + 1)
            end = start + count
            tokens[start:end], labels[start:end] = ids[:-1], ids[1:]
            loss_mask[start:end], is_padding[start:end] = is_assistants[1:], False
            starts[start:end], starts[end:] = start, end  # Padding is a document of its own.
            positions_left[start:end] = np.arange(count)[::-1]
            start = end
        sample = {
            "tokens": tokens,
            "labels": labels,
            "loss_mask": loss_mask,
            "position_ids": np.arange(length) - starts,
            "document_starts": starts,
            "padding_mask": is_padding,
            "positions_left": positions_left,
        }
        return {name: torch.from_numpy(array) for name, array in sample.items()}


def _fitted(source: Conversations, config: ChatDatasetConfig) -> Sequence[np.ndarray]:
    """Return the positions that each conversation takes in a row; then how many are cut, and what they lose.

    The last token is only a label. A conversation that is too long ends with the assistant's last token that
    fits, and takes no position if there is none.
    """
    length = int(config.sequence_length)

    def build() -> tuple[np.ndarray, np.ndarray]:
        positions = source.sequence_lengths - 1
        too_long = lost_tokens = 0
        for number in map(int, np.flatnonzero(positions > length)):
            predicted = source.tokens(number)[1][1:]
            positions[number] = np.flatnonzero(predicted[:length]).max(initial=-1) + 1
            too_long += int(predicted[length:].any())
            lost_tokens += int(predicted[length:].sum())
        return positions, np.array([too_long, lost_tokens])

    name, lengths = os.path.basename(source.path_prefix), fingerprint(source.sequence_lengths)
    inputs = {"tokens": name, "lengths": lengths, "sequence length": length}
    return cached(config.path_to_cache, "ChatDataset-positions", inputs, 4 * len(source), build)


def _pack(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """Give each item, in turn, the number of its row: best fit, among a bounded number of open rows."""
    row_of = np.empty(len(sizes), np.int64)
    open_rows: list[tuple[int, int]] = []  # Each one's room and number, fullest first.
    rows = 0
    for item, size in enumerate(map(int, sizes)):
        place = bisect_left(open_rows, (size, 0))
        if place < len(open_rows):
            room, row = open_rows.pop(place)
        else:
            room, row, rows = capacity, rows, rows + 1
        row_of[item] = row
        insort(open_rows, (room - size, row))
        del open_rows[:-_OPEN_ROWS]
    return row_of


def problems(args: Args, paths: Sequence[str]) -> Iterator[str]:
    """Find what can be told before the tokenizer is loaded."""
    if args.mock_data:
        yield "--mock-data has no conversations for --sft; give --data-path FILE.jsonl."
    for path in paths:
        if not os.path.exists(path) and IndexedDataset.exists(path):
            yield f"{path} is a .bin/.idx pair, but --sft reads conversations as text; give their file."
            continue
        try:
            files.find([path])
        except (UserError, OSError) as error:
            yield str(error)
