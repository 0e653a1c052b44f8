"""Corpora as they are published: every format gives the same tokens, and every fault is located."""

import bz2
import gzip
import io
import json
import lzma

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatron.cli import main
from megatron.core.datasets._corpus import lines, rows
from megatron.core.datasets.indexed_dataset import IndexedDataset

TEXTS = [f"{n} {n % 7}\n" + " ".join(map(str, range(n % 23 + 1))) for n in range(90)]
TABLE = pa.table({"id": list(range(len(TEXTS))), "text": TEXTS})
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
PARAGRAPHS = ["--text-documents", "paragraph"]
PROSE = "\n\n".join(TEXTS).encode()


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(rows, "BATCH_SIZE", 300)


def preprocess(folder, source, *flags):
    tokenizer = ["--tokenizer-type", "NullTokenizer", "--vocab-size", "100", "--append-eod"]
    paths = ["--input", str(folder / source), "--output-prefix", str(folder / "out/a")]
    main(["preprocess", "--overwrite", "--workers", "1", *paths, *tokenizer, *flags])
    return output(folder)


def output(folder):
    return {path.name: path.read_bytes() for path in (folder / "out").iterdir()}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.fixture
def expected(tmp_path):
    write(tmp_path, {"clean.jsonl": JSONL})
    files = preprocess(tmp_path, "clean.jsonl")
    ids = [int(word) for text in TEXTS for word in [*text.split(), 99]]
    assert files["a_text_document.bin"] == np.array(ids, "<u2").tobytes()
    return files


def parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def arrow(table, new=pa.ipc.new_stream, rows_in_batch=None, **options):
    sink = io.BytesIO()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows_in_batch)
    return sink.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def zstd_with_a_long_window(content):
    """One raw block, in a frame that asks for 2 GiB of window, as `zstd --long=31` writes from a pipe."""
    header = b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3])
    return header + (len(content) << 3 | 1).to_bytes(3, "little") + content


FORMATS = {
    "a.parquet": parquet(TABLE),
    "groups.parquet": parquet(TABLE, row_group_size=7, compression="zstd"),
    "large.PARQUET": parquet(pa.table({"text": pa.array(TEXTS, pa.large_string())})),
    "dictionary.parquet": parquet(pa.table({"text": pa.array(TEXTS).dictionary_encode()})),
    "stream.arrow": arrow(TABLE, rows_in_batch=40),
    "file.arrow": arrow(TABLE, pa.ipc.new_file),
    "packed.feather": arrow(TABLE, pa.ipc.new_file, 40, compression="lz4"),
    "lists.arrow": arrow(pa.table({"text": [[text] for text in TEXTS]})),
    "frames.jsonl.zst": zstd(JSONL[:1001]) + zstd(JSONL[1001:]),
    "long.jsonl.zst": zstd_with_a_long_window(JSONL),
    "members.json.gz": gzip.compress(JSONL[:1001]) + gzip.compress(JSONL[1001:]),
    "a.jsonl.xz": lzma.compress(JSONL),
    "a.ndjson.bz2": bz2.compress(JSONL),
    "records.txt": JSONL,
    "prose.txt": PROSE,
    "windows.txt": b"\xef\xbb\xbf\r\n" + PROSE.replace(b"\n\n", b"\n \t\n\n").replace(b"\n", b"\r\n"),
    "prose.txt.zst": zstd(PROSE + b"\n"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_files(tmp_path, expected, name):
    write(tmp_path, {name: FORMATS[name]})
    assert preprocess(tmp_path, name, *PARAGRAPHS) == expected


def test_each_format_trains_the_same_tokenizer(tmp_path):
    """It sees the characters themselves, where NullTokenizer would miss a change of whitespace."""
    models = set()
    for name in ("members.json.gz", "a.parquet", "stream.arrow", "windows.txt"):
        write(tmp_path, {name: FORMATS[name]})
        paths = ["--input", str(tmp_path / name), "--output-prefix", str(tmp_path / "tok")]
        main(["train-tokenizer", *paths, *PARAGRAPHS, "--vocab-size", "300", "--overwrite"])
        models.add((tmp_path / "tok.model").read_bytes())
    assert len(models) == 1


def test_a_text_file_is_one_document_by_default(tmp_path, expected, capsys):
    write(tmp_path, {f"in/{n:02}.txt": text.replace("\n", "\n\n").encode() for n, text in enumerate(TEXTS)})
    assert preprocess(tmp_path, "in") == expected
    assert "Each text file is one document" in capsys.readouterr().out


def test_one_long_text_gets_a_warning_and_can_be_divided_by_lines(tmp_path, expected, capsys):
    write(tmp_path, {"lines.txt": "\r\n".join(["", *(text.replace("\n", " ") for text in TEXTS)]).encode()})
    for flags, hint in ([], "paragraph, or line, makes"), (PARAGRAPHS, "--text-documents line makes"):
        preprocess(tmp_path, "lines.txt", *flags)
        assert hint in capsys.readouterr().err
    assert preprocess(tmp_path, "lines.txt", "--text-documents", "line") == expected
    assert not capsys.readouterr().err


def test_a_format_can_be_named(tmp_path, expected):
    write(tmp_path, {"blob": FORMATS["a.parquet"]})
    with pytest.raises(SystemExit, match="pass --input-format"):
        preprocess(tmp_path, "blob")
    assert preprocess(tmp_path, "blob", "--input-format", "parquet") == expected


def test_a_downloaded_folder(tmp_path, expected, capsys):
    rest = b"".join(JSONL.splitlines(keepends=True)[60:])
    data = {"data/a/0.parquet": parquet(TABLE[:30]), "data/b.arrow": arrow(TABLE[30:60])}
    data |= {"data/c.jsonl.zst": zstd(rest), "data/d.json.gz": b""}
    others = ["README.md", "LICENSE.txt", ".gitattributes", "dataset_infos.json", "load.py", "data/._b.arrow"]
    write(tmp_path / "in", data | dict.fromkeys([*others, ".cache/huggingface/a.json"], b"1 2 3"))
    assert preprocess(tmp_path, "in") == expected
    said = capsys.readouterr()
    assert all(name in said.out.partition("Not reading")[2] for name in [*others, ".cache"])
    assert all(name in said.out.partition("Not reading")[0] for name in data)
    assert "nothing in" in said.err
    (tmp_path / "in/load.py").unlink()
    assert preprocess(tmp_path, "in/*") == preprocess(tmp_path, "in/**") == expected


def test_a_saved_data_set_is_read_by_its_list_of_shards(tmp_path, expected, capsys):
    state = json.dumps({"_data_files": [{"filename": "data-b.arrow"}, {"filename": "data-a.arrow"}]})
    shards = {"data-b.arrow": arrow(TABLE[:9]), "data-a.arrow": arrow(TABLE[9:])}
    for split in ("train", "test"):
        write(tmp_path / "in" / split, shards | {"state.json": state.encode(), "cache-1.arrow": arrow(TABLE)})
    assert preprocess(tmp_path, "in/train") == expected
    assert "held-out" not in capsys.readouterr().out
    preprocess(tmp_path, "in")
    assert "test/data-a.arrow" in capsys.readouterr().out.partition("held-out")[2]
    (tmp_path / "in/train/data-a.arrow").unlink()
    with pytest.raises(SystemExit, match=r"lists data-a\.arrow, which the folder lacks"):
        preprocess(tmp_path, "in/train")


def with_cell(cell):
    return pa.table({"text": pa.array([*TEXTS[:50], cell, *TEXTS[50:]], pa.binary()).view(pa.string())})


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.parquet", parquet(with_cell(None), row_group_size=20), "row 51: 'text' must be .* not null"),
        ("a.arrow", arrow(with_cell(None), rows_in_batch=20), "row 51: 'text' must be .* not null"),
        ("a.parquet", parquet(with_cell(b"caf\xe9")), "row 51: not UTF-8"),
        ("a.txt", b"1\n\xe9\n\n" + PROSE, "line 2: not UTF-8"),
    ],
    ids=range(4),
)
def test_a_bad_row_is_located_or_counted(tmp_path, expected, capsys, name, content, reason):
    write(tmp_path, {name: content})
    with pytest.raises(SystemExit, match=f"{name}, {reason}"):
        preprocess(tmp_path, name, *PARAGRAPHS)
    assert output(tmp_path) == expected
    assert preprocess(tmp_path, name, *PARAGRAPHS, "--skip-bad-lines") == expected
    assert "Skipped 1 bad line of 91" in capsys.readouterr().out


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


CHECKED = parquet(TABLE, write_page_checksum=True, compression="none")
OFFSETS = np.cumsum([0, *map(len, TEXTS)]).astype("<i4").tobytes()
DAMAGED = r"(row|line) \d+: the file is damaged"
UNUSABLE = {
    "column.parquet": (parquet(pa.table({"body": TEXTS})), r"row 1: there is no column 'text' among \['body"),
    "column.arrow": (arrow(pa.table({"body": TEXTS})), "row 1: there is no column 'text'"),
    "numbers.parquet": (parquet(pa.table({"text": [1, 2]})), "left nothing"),
    "bytes.parquet": (parquet(pa.table({"text": [b"1"]})), "left nothing"),
    "no-rows.parquet": (parquet(TABLE[:0]), "nothing to read"),
    "cut.parquet": (FORMATS["a.parquet"][:-9], DAMAGED),
    "flipped.parquet": (flipped(CHECKED, CHECKED.index(b"50 1\n")), DAMAGED),
    "cut-file.arrow": (FORMATS["file.arrow"][:-9], DAMAGED),
    "cut-stream.arrow": (FORMATS["stream.arrow"][:-99], "row 81: the file is damaged"),
    "between-batches.arrow": (FORMATS["stream.arrow"][:-8], "row 91: the file is damaged"),
    "joined.arrow": (FORMATS["stream.arrow"] * 2, "row 91: the file is damaged"),
    "offset.arrow": (flipped(arrow(TABLE), arrow(TABLE).index(OFFSETS) + 4 * 50 + 3), DAMAGED),
    "empty.arrow": (b"", DAMAGED),
    "cut.jsonl.zst": (FORMATS["frames.jsonl.zst"][:-9], DAMAGED),
    "flipped.json.gz": (flipped(gzip.compress(JSONL), -6), DAMAGED),
    "cut.jsonl.xz": (FORMATS["a.jsonl.xz"][:-9], DAMAGED),
    "cut.jsonl.bz2": (FORMATS["a.ndjson.bz2"][:-9], DAMAGED),
    "cut.txt.gz": (gzip.compress(PROSE[:400])[:-9], DAMAGED),
    "wide.txt": ("1 2".encode("utf-16-le"), "left nothing"),
    "book.txt": (PROSE, "line 1: the document is over 500 characters long. Pass --text-documents"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_an_unusable_file_is_never_skipped(tmp_path, expected, monkeypatch, name):
    monkeypatch.setattr(lines, "_MAX_CHARACTERS", 500)
    content, reason = UNUSABLE[name]
    write(tmp_path, {name: content})
    with pytest.raises(SystemExit, match=f"{name}.*{reason}"):
        preprocess(tmp_path, name, "--skip-bad-lines")
    assert output(tmp_path) == expected


def test_a_damaged_last_shard_is_found_before_the_first_is_read(tmp_path):
    write(tmp_path, {"in/0.jsonl": b"oops", "in/1.parquet": b"PAR1"})
    with pytest.raises(SystemExit, match=r"1\.parquet"):
        preprocess(tmp_path, "in")


def test_folders_without_an_end_or_without_data(tmp_path):
    write(tmp_path, {"in/README.md": b"1", "in/a.csv": b"1"})
    with pytest.raises(SystemExit, match=r"no corpus file .* only .*README\.md, .*a\.csv"):
        preprocess(tmp_path, "in")
    (tmp_path / "in/again").symlink_to(tmp_path / "in")
    with pytest.raises(SystemExit, match="link to a folder that holds it"):
        preprocess(tmp_path, "in")


def test_workers_read_tables_and_several_columns(tmp_path):
    write(tmp_path, {"a.parquet": parquet(pa.table({"a": TEXTS, "b": TEXTS[::-1]}))})
    preprocess(tmp_path, "a.parquet", "--json-keys", "b", "a", "--workers", "2")
    a, b = ([ids.tolist() for ids in IndexedDataset(tmp_path / f"out/a_{key}_document")] for key in "ab")
    assert a == b[::-1] == [[*map(int, text.split()), 99] for text in TEXTS]
