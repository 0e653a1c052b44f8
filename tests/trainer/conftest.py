import numpy as np
import pytest

from support import token_files
from support.trainer import NULL_TOKENIZER, words


@pytest.fixture
def write_corpus(tmp_path):
    """Writes documents as a token file pair, and gives the flags that train on it."""

    def write(documents, name="corpus"):
        prefix = tmp_path / name
        prefix.parent.mkdir(exist_ok=True)
        token_files.write(prefix, documents)
        return " ".join(words(NULL_TOKENIZER, "--split 8,1,1 --data-path", prefix))

    return write


@pytest.fixture
def corpus(write_corpus):
    """Documents that count up, and end with the end-of-document token."""
    random = np.random.default_rng(0)
    return write_corpus(
        [*np.arange(random.integers(60), 99)[: random.integers(3, 30)], 99] for _ in range(300)
    )
