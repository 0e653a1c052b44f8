import numpy as np
import pytest

from support import token_files
from support.trainer import MOE, NULL_TOKENIZER, TINY, words


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """The flags of a small MoE run, on a corpus whose index is built far sooner than the mock one's."""
    prefix = tmp_path_factory.mktemp("adapters") / "corpus"
    token_files.write(prefix, np.random.default_rng(0).integers(99, size=(40, 30)))
    return " ".join(words(TINY, MOE, NULL_TOKENIZER, "--split 1,0,0 --data-path", prefix))
