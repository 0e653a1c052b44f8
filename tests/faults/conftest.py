import pytest
from small_runs import write_tokens

from support.trainer import MOE, NULL_TOKENIZER, TINY, words


@pytest.fixture(scope="session")
def tokens(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("faults") / "corpus")


@pytest.fixture(scope="session")
def run(tokens):
    """The flags of a small MoE run."""
    return " ".join(words(TINY, MOE, NULL_TOKENIZER, "--split 8,1,1 --data-path", tokens))
