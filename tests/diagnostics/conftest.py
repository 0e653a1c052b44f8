import numpy as np
import pytest

from support import token_files
from support.trainer import MOE, NULL_TOKENIZER, TINY


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    """The flags of a tiny MoE on random tokens, which are indexed far sooner than the mock data."""
    prefix = tmp_path_factory.mktemp("data") / "corpus"
    token_files.write(prefix, np.random.default_rng(0).integers(0, 99, (200, 40)))
    return f"{TINY} {MOE} {NULL_TOKENIZER} --data-path {prefix} --split 8,1,1"
