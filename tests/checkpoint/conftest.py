import pytest
from saved_runs import write_corpus


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("data") / "corpus")
