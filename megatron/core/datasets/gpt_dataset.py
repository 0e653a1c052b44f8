"""Fixed-length samples cut from shuffled sequences, in Megatron's order."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from megatron.core._base.errors import UserError
from megatron.core.datasets._cache import cached, default_folder, fingerprint
from megatron.core.datasets._native import index_helpers
from megatron.core.datasets.blended_megatron_dataset_config import BlendedMegatronDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.megatron_dataset import MegatronDataset
from megatron.core.datasets.utils import Split

__all__ = ["GPTDataset", "GPTDatasetConfig", "MockGPTDataset"]

_PAST_THE_END = -1  # fills a partial sample
_UNSUPPORTED = (
    "allow_ambiguous_pad_tokens",
    "renormalize_blend_weights",
    "hybrid_context_parallel",
    "object_storage_cache_path",
    "s3_cache_path",
)


@dataclass
class GPTDatasetConfig(BlendedMegatronDatasetConfig):
    """Configures a `GPTDataset`: the files, and how a sample treats the end-of-document token, EOD."""

    reset_position_ids: bool = False
    """Positions restart after an EOD."""
    reset_attention_mask: bool = False
    """`attention_mask` hides earlier documents."""
    eod_mask_loss: bool = False
    """No loss where the input token is EOD."""
    inter_document_masking: bool = False
    """Positions and attention restart with each stored sequence, whether or not an EOD ends the last."""
    create_attention_mask: bool = True
    """Without it, a sample that hides documents has `document_starts` [s]: where each token's begins."""
    drop_last_partial_validation_sequence: bool = True
    add_extra_token_to_sequence: bool = True
    """Without it, a sample does not read the next one's first token, so its last position has no loss."""

    # Megatron's scripts pass these. They tune its caches or pad its chat data, and have no effect here.
    fast_cache_load: bool = False
    defer_npy_index_mmap: bool = False
    sequences_per_dataset: dict[str, Any] | None = None
    context_parallel_size: int | None = None
    data_parallel_size: int = 1
    sequence_parallel_size: int = 0
    # And these, which must stay unset.
    allow_ambiguous_pad_tokens: bool = False
    renormalize_blend_weights: bool = False
    hybrid_context_parallel: bool = False
    object_storage_cache_path: str | None = None
    s3_cache_path: str | None = None

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        for name in _UNSUPPORTED:
            if getattr(self, name):
                yield f"GPTDatasetConfig does not support {name}; leave it out."
        if self.full_validation and not self.add_extra_token_to_sequence:
            yield "full_validation predicts every token, so it needs add_extra_token_to_sequence."
        if self.tokenizer is None:
            yield "GPTDatasetConfig needs a tokenizer, or any object with an `eod` id."


class GPTDataset(MegatronDataset):
    """Cuts at least `num_samples` samples (None: one epoch) from the sequences `indexed_indices`.

    `document_index` lists the shuffled sequences of all epochs, which form one stream of tokens. Row j of
    `sample_index` locates token j * sequence_length of it, as (place in `document_index`, offset). Item i is
    sample `shuffle_index[i]`.

    Under `config.full_validation` the valid split `is_whole`: one epoch in order, with its partial sample.
    """

    def __init__(
        self,
        indexed_dataset: Any,
        dataset_path: str | None,
        indexed_indices: np.ndarray,
        num_samples: int | None,
        index_split: Split,
        config: GPTDatasetConfig,
    ) -> None:
        super().__init__(indexed_dataset, dataset_path, indexed_indices, num_samples, index_split, config)
        self._vocab_size = _id_of(config.tokenizer, "vocab_size")
        marks_documents = config.reset_position_ids or config.reset_attention_mask or config.eod_mask_loss
        self._eod = config.tokenizer.eod if marks_documents else None

        lengths = self.dataset.sequence_lengths[self.indices]
        tokens = int(lengths.sum(dtype=np.int64))
        self.is_whole = index_split is Split.valid and config.full_validation
        indices = self._in_order(tokens) if self.is_whole and tokens else self._shuffled(lengths, tokens)
        self.document_index, self.sample_index, self.shuffle_index = indices

    def _in_order(self, tokens: int) -> Sequence[np.ndarray]:
        samples = -(-(tokens - 1) // self.config.sequence_length)
        sequences = np.array(self.indices, np.int32 if max(len(self.dataset), samples) < 2**31 else np.int64)
        return sequences, self._sample_starts(sequences, samples), np.arange(samples)

    def _shuffled(self, lengths: np.ndarray, tokens: int) -> Sequence[np.ndarray]:
        config, num_samples = self.config, self.num_samples
        keep_partial = self.index_split is Split.valid and not config.drop_last_partial_validation_sequence
        return cached(
            config.path_to_cache or default_folder(self.dataset_path),
            f"GPTDataset-{self.index_split.name}",
            {
                "sequences": fingerprint(self.indices),
                "lengths": fingerprint(lengths),
                "samples": num_samples and int(num_samples),
                "sequence length": int(config.sequence_length),
                "seed": int(config.random_seed),
                "partial sample": keep_partial,
                **({} if config.add_extra_token_to_sequence else {"extra token": False}),
            },
            _index_bytes(len(lengths), tokens, int(num_samples or 0), config.sequence_length),
            lambda: self._build_indices(tokens, keep_partial),
        )

    @staticmethod
    def build_low_level_dataset(dataset_path: str, config: GPTDatasetConfig) -> Any:
        if config.mock:
            raise UserError("No data paths were given. Set blend or blend_per_split, or use MockGPTDataset.")
        return IndexedDataset(dataset_path, mmap=config.mmap_bin_files)

    def _build_indices(self, tokens: int, keep_partial: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if not tokens:
            return np.empty(0, np.int32), np.zeros((1, 2), np.int32), np.empty(0, np.int32)
        length, wanted = int(self.config.sequence_length), int(self.num_samples or 0)
        extra = int(self.config.add_extra_token_to_sequence)
        epochs = max(-(-(wanted * length + extra) // tokens), 1)
        padding = length - 1 if keep_partial else 0
        samples = (epochs * tokens - extra + padding) // length
        # If little of the last epoch is needed, it is shuffled apart, so that the others are seen in full.
        earlier_samples = ((epochs - 1) * tokens - extra) // length
        apart = epochs > 1 and wanted - earlier_samples < int(0.8 * ((tokens - extra) // length))

        dtype = np.int32 if max(epochs * len(self.dataset), samples) < 2**31 else np.int64
        sequences = np.tile(np.asarray(self.indices, dtype), epochs)
        order = np.arange(samples, dtype=dtype)
        random = np.random.RandomState(self.config.random_seed)
        earlier_sequences = len(sequences) - len(self.indices)
        for array, cut in [(sequences, earlier_sequences), (order, earlier_samples)]:
            for part in np.split(array, [cut] if apart else []):
                random.shuffle(part)
        return sequences, self._sample_starts(sequences, samples), order

    def _sample_starts(self, sequences: np.ndarray, samples: int) -> np.ndarray:
        lengths = np.require(self.dataset.sequence_lengths, np.int32, ["ALIGNED", "C"])
        return index_helpers().sample_starts(lengths, sequences, int(self.config.sequence_length), samples)

    def __len__(self) -> int:
        return len(self.shuffle_index)

    def __getitem__(self, idx: int | None) -> dict[str, torch.Tensor]:
        """Return `tokens`, `labels`, `loss_mask`, `position_ids`, all [s]; `attention_mask` [1, s, s].

        Item None fills up a batch: it is the first sample, with no loss.
        """
        if idx is None:
            first = self[0]
            return first | {"loss_mask": torch.zeros_like(first["loss_mask"])}
        config = self.config
        text, sequence_starts = self._text(int(self.shuffle_index[idx]))
        if not config.add_extra_token_to_sequence:
            text[-1] = _PAST_THE_END
        padding = text == _PAST_THE_END
        positions = np.arange(config.sequence_length)
        ends = text[:-1] == self._eod if self._eod is not None else np.zeros(len(positions), bool)
        # The position at which each token's document starts.
        starts = np.maximum.accumulate(np.append(0, ends[:-1] * positions[1:]))
        stored_starts = sequence_starts[:-1] if config.inter_document_masking else np.zeros_like(positions)
        visible_from = np.maximum(starts, stored_starts) if config.reset_attention_mask else stored_starts
        counted_from = np.maximum(starts, stored_starts) if config.reset_position_ids else stored_starts
        text[padding] = 0
        sample = {
            "tokens": text[:-1],
            "labels": text[1:].copy(),
            "loss_mask": (~(padding[1:] | (ends & config.eod_mask_loss))).astype(np.float32),
            "position_ids": positions - counted_from,
        }
        if self.is_whole:
            sample["padding_mask"] = padding[1:]
        if config.create_attention_mask:
            hidden = (positions > positions[:, None]) | (positions < visible_from[:, None])
            sample["attention_mask"] = hidden[None]
        elif config.reset_attention_mask or config.inter_document_masking:
            sample["document_starts"] = visible_from
        return {name: torch.from_numpy(array) for name, array in sample.items()}

    def _text(self, sample: int) -> tuple[np.ndarray, np.ndarray]:
        """Read a sample's sequence_length + 1 ids, and the position at which each one's sequence starts."""
        (first, offset), (last, end) = self.sample_index[sample : sample + 2].tolist()
        text = np.full(self.config.sequence_length + 1, _PAST_THE_END, np.int64)
        filled, starts = 0, np.zeros_like(text)
        for place in range(first, last + 1):
            length = end + 1 - offset if place == last else None
            part = self.dataset.get(self.document_index[place], offset, length)
            self._check_ids(part, self.document_index[place])
            text[filled : filled + len(part)] = part
            starts[filled : filled + 1] = filled
            filled, offset = filled + len(part), 0
        return text, np.maximum.accumulate(starts)

    def _check_ids(self, ids: np.ndarray, sequence: int) -> None:
        for token in (ids.min(), ids.max()) if len(ids) else ():
            if token < 0 or (self._vocab_size is not None and token >= self._vocab_size):
                boundaries = getattr(self.dataset, "document_indices", None)
                document = sequence
                if boundaries is not None:
                    document = int(np.searchsorted(boundaries, sequence, "right")) - 1
                raise UserError(
                    f"Dataset {self.dataset_path} holds token id {token} in document {document} (the first "
                    f"is 0), outside the tokenizer's vocabulary of {self._vocab_size}. Use the tokenizer "
                    "that the data was preprocessed with."
                )


def _index_bytes(sequences: int, tokens: int, samples: int, length: int) -> int:
    epochs = samples * int(length) // max(tokens, 1) + 1
    return epochs * (4 * sequences + 12 * tokens // int(length))


class MockGPTDataset(GPTDataset):
    """Samples a synthetic corpus whose sequences count 1, 2, 3, ... and end with EOD."""

    @staticmethod
    def build_low_level_dataset(dataset_path: str, config: GPTDatasetConfig) -> Any:
        return _CountingSequences(_id_of(config.tokenizer, "vocab_size"), config.tokenizer.eod)


class _CountingSequences:
    def __init__(self, vocab_size: int | None, eod: int) -> None:
        self.sequence_lengths = np.random.default_rng(0).integers(1, 4096, size=100_000, dtype=np.int32)
        self._counting, self._eod = np.arange(1, 4096) % (vocab_size or 4096), eod

    def __len__(self) -> int:
        return len(self.sequence_lengths)

    def get(self, idx: int, offset: int, length: int | None) -> np.ndarray:
        return np.append(self._counting[: self.sequence_lengths[idx] - 1], self._eod)[offset:][:length]


def _id_of(tokenizer: Any, name: str) -> int | None:
    """Read an attribute that a tokenizer may lack, which Megatron's own tokenizers say by raising."""
    with suppress(AttributeError, NotImplementedError, UserError):
        return getattr(tokenizer, name)
    return None
