import numpy as np
import pytest

from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from support.trainer import MOE, NULL_TOKENIZER, TINY


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    """The flags of a tiny MoE on random tokens, which are indexed far sooner than the mock data."""
    prefix, generator = tmp_path_factory.mktemp("data") / "corpus", np.random.default_rng(0)
    with IndexedDatasetBuilder(f"{prefix}.bin") as builder:
        for _ in range(200):
            builder.add_document(generator.integers(0, 99, 40), [40])
        builder.finalize(f"{prefix}.idx")
    return f"{TINY} {MOE} {NULL_TOKENIZER} --data-path {prefix} --split 8,1,1"
