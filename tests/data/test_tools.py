"""`megatron preprocess` and `megatron merge`."""

import gzip
import json
import multiprocessing
import subprocess
import sys

import numpy as np
import pytest

from megatron.cli import main
from megatron.core._base.errors import RunError
from megatron.core._base.workers import parallel_map
from megatron.core.datasets._corpus import lines, rows
from megatron.core.datasets.indexed_dataset import IndexedDataset
from support.reference import ROOT

LINES = [json.dumps({"text": " ".join(map(str, range(n, 2 * n)))}).encode() for n in range(1, 41)]
CLEAN = b"\n".join(LINES) + b"\n"
NULL = ["--tokenizer-type", "NullTokenizer", "--vocab-size", "100"]


def preprocess(folder, content, *flags, name="in.jsonl"):
    (folder / name).write_bytes(content)
    paths = ["--input", str(folder / name), "--output-prefix", str(folder / "out/a")]
    main(["preprocess", "--overwrite", *paths, *NULL, "--append-eod", "--workers", "1", *flags])
    return output(folder)


def output(folder):
    return {path.name: path.read_bytes() for path in (folder / "out").iterdir()}


def children():
    """Some may be left from other tests in this process."""
    return set(multiprocessing.active_children())


def test_fields_lists_and_empty_texts(tmp_path):
    records = [{"a": "1 2", "b": ["3", "", "4 5"]}, {"a": "", "b": []}, {"a": "6", "b": "7"}]
    preprocess(tmp_path, "\n".join(map(json.dumps, records)).encode(), "--json-keys", "a", "b")
    a, b = (IndexedDataset(tmp_path / f"out/a_{key}_document") for key in "ab")
    assert ([s.tolist() for s in a], a.document_indices.tolist()) == ([[1, 2, 99], [6, 99]], [0, 1, 1, 2])
    assert ([s.tolist() for s in b], b.document_indices.tolist()) == (
        [[3], [4, 5, 99], [7, 99]],
        [0, 2, 2, 3],
    )
    assert a.dtype == np.uint16


def test_a_large_vocabulary_is_stored_in_32_bits(tmp_path):
    files = preprocess(tmp_path, b'{"text": "65498"}', "--vocab-size", "65500")
    assert files["a_text_document.bin"] == np.array([65498, 65499], "<i4").tobytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.jsonl", b"\xef\xbb\xbf" + CLEAN),
        ("joined.jsonl", b"\n\xef\xbb\xbf".join(LINES)),
        ("crlf.jsonl", CLEAN.replace(b"\n", b"\r\n")),
        ("cr.jsonl", CLEAN.replace(b"\n", b"\r")),
        ("blank.jsonl", b"\n" + CLEAN.replace(b"\n", b"\n \n\n")),
        ("packed[1].jsonl.gz", gzip.compress(CLEAN)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert preprocess(tmp_path, content, name=name) == preprocess(tmp_path, CLEAN)


def test_workers_and_partitions_do_not_change_the_output(tmp_path, monkeypatch, capsys):
    expected, earlier = preprocess(tmp_path, CLEAN), children()
    monkeypatch.setattr(rows, "BATCH_SIZE", 100)
    assert preprocess(tmp_path, CLEAN, "--workers", "3", "--partitions", "2") == expected
    assert "No effect here: --partitions" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="line 41: "):
        preprocess(tmp_path, CLEAN + b"oops\n" + CLEAN, "--workers", "2")
    assert children() <= earlier


def test_several_files_are_read_in_order(tmp_path):
    (tmp_path / "part1").write_bytes(LINES[0])
    (tmp_path / "part2").write_bytes(b"\n".join(LINES[1:]))
    assert preprocess(tmp_path, b"", "--input", str(tmp_path / "part*")) == preprocess(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"body": "1"}', "no 'text'"),
        (b'{"text": null}', "not null"),
        (b'{"text": 7}', "not 7"),
        (b'{"text": ["1", 2]}', "not 2"),
        (b'["1"]', "expected a JSON object"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"text": "1 2', "Unterminated"),
        (b'{"text": "one"}', "whole numbers"),
        (b'{"text": "100"}', "id 100 is outside"),
        pytest.param(b'{"text": ' + b"[" * 100_000, "JSON", id="nested"),
    ],
)
def test_a_bad_line_is_located_or_counted(tmp_path, capsys, line, reason):
    before = preprocess(tmp_path, LINES[0])
    flawed = b"\n".join([LINES[0], b"", line, *LINES[1:]])
    with pytest.raises(SystemExit, match=f"in.jsonl, line 3: .*{reason}"):
        preprocess(tmp_path, flawed)
    assert output(tmp_path) == before
    assert preprocess(tmp_path, flawed, "--skip-bad-lines") == preprocess(tmp_path, CLEAN) != before
    assert "Skipped 1 bad line of 41" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "flags", "reason"),
    [
        ("a", b"\n", [], "No document"),
        ("a", b"prose", ["--skip-bad-lines"], "No document"),
        ("a", b'{"text": ""}', [], "is empty"),
        ("a", b"", ["--input", "mistyped.jsonl"], "no such file"),
        ("a.gz", gzip.compress(CLEAN)[:-20], ["--skip-bad-lines"], "damaged or cut short"),
        ("a", b"x" * 501, ["--skip-bad-lines"], "line 1 is over 500 characters"),
    ],
    ids=range(6),
)
def test_unusable_input_leaves_earlier_output(tmp_path, monkeypatch, name, content, flags, reason):
    monkeypatch.setattr(lines, "_MAX_CHARACTERS", 500)
    before = preprocess(tmp_path, CLEAN)
    with pytest.raises(SystemExit, match=reason):
        preprocess(tmp_path, content, *flags, name=name)
    assert output(tmp_path) == before


def test_sentence_splitting_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        preprocess(tmp_path, CLEAN, "--split-sentences")
    assert "--split-sentences is not supported" in capsys.readouterr().err


def test_a_dead_worker_is_an_error():
    earlier = children()
    results = parallel_map(abs, iter(range(99)), 2)
    assert next(results) == 0
    worker, _ = children() - earlier
    worker.kill()
    with pytest.raises(RunError, match="exit code -9"):
        list(results)
    assert children() <= earlier


def test_the_tools_do_not_load_torch():
    imports = "from megatron._tools import merge, preprocess, train_tokenizer"
    code = f"{imports}; import sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, timeout=60)


def test_merging_parts_equals_preprocessing_the_whole(tmp_path):
    parts = tmp_path / "parts"
    whole = preprocess(tmp_path, CLEAN)
    for name, part in ("v1.1", LINES[:7]), ("v1.2", LINES[7:]):
        preprocess(tmp_path, b"\n".join(part), "--output-prefix", str(parts / name))
    preprocess(tmp_path, LINES[0])
    merge = [
        "merge",
        "--overwrite",
        "--input",
        str(parts),
        "--output-prefix",
        str(tmp_path / "out/a_text_document"),
    ]
    main(merge)
    assert output(tmp_path) == whole

    with pytest.raises(SystemExit, match="is one of the pairs"):
        main([*merge, "--output-prefix", str(parts / "v1.1_text_document")])
    preprocess(tmp_path, CLEAN, "--output-prefix", str(parts / "wide"), "--vocab-size", "70000")
    with pytest.raises(SystemExit, match="holds int32 ids and cannot join uint16"):
        main(merge)
    (parts / "wide_text_document.idx").unlink()
    with pytest.raises(SystemExit, match=r"Cannot find .*wide_text_document\.idx"):
        main(merge)
    assert output(tmp_path) == whole
