"""Token files for tests that follow each sample or token through a run."""

import numpy as np

from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.training import _gpt


def write(prefix, documents):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.int32)
    for document in documents:
        builder.add_document(np.array(document, np.int32), [len(document)])
    builder.finalize(f"{prefix}.idx")
    return prefix


def random_documents(lengths, seed=0, vocabulary=99):
    random = np.random.default_rng(seed)
    return [random.integers(vocabulary, size=length).tolist() for length in lengths]


def print_samples():
    """A `prepare` after which a run prints each sample that it reads."""
    step = _gpt.forward_step

    def printing(batches, model):
        batch = next(batches)
        for row in batch["tokens"].tolist():
            print("sample", row)
        return step(iter([batch]), model)

    _gpt.forward_step = printing
