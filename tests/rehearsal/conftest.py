import json

import pytest

from support.reference import ROOT
from support.trainer import run_here, words


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """The flags that train on the licence, a clause to a document, with a tokenizer made from it."""
    folder = tmp_path_factory.mktemp("licence")
    lines, prefix = folder / "lines.jsonl", folder / "licence"
    clauses = " ".join((ROOT / "LICENSE").read_text().split()).split(", ")
    lines.write_text("\n".join(json.dumps({"text": clause}) for clause in clauses))
    files = words("--input", lines, "--output-prefix", prefix)
    tokenizer = words("--tokenizer-type SentencePieceTokenizer --tokenizer-model", folder / "licence.model")
    for command in (
        ["train-tokenizer", *files, "--vocab-size", "501"],
        ["preprocess", *files, *tokenizer, "--append-eod", "--workers", "1"],
    ):
        run = run_here(command)
        assert run.status == 0, run.output
    return " ".join(words(*tokenizer, "--split 8,1,1 --data-path", folder / "licence_text_document"))
