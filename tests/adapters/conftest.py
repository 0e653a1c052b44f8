import numpy as np
import pytest

from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from support.trainer import MOE, NULL_TOKENIZER, TINY, words


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """The flags of a small MoE run, on a corpus whose index is built far sooner than the mock one's."""
    prefix = tmp_path_factory.mktemp("adapters") / "corpus"
    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.int32)
    for document in np.random.default_rng(0).integers(99, size=(40, 30)):
        builder.add_document(document, [len(document)])
    builder.finalize(f"{prefix}.idx")
    return " ".join(words(TINY, MOE, NULL_TOKENIZER, "--split 1,0,0 --data-path", prefix))
