"""Peak memory of `megatron preprocess` for each format, at two sizes of the same corpus.

    python benchmarks/corpus_memory.py [--megabytes 50 500]

The Parquet file is one row group, and each Arrow file one record batch. The text is long numbers for
NullTokenizer, so that reading is most of the work. It does not repeat, so no format can store it only once.
"""

import argparse
import hashlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

NAMES = ("a.jsonl", "a.json.gz", "a.jsonl.zst", "a.txt", "a.parquet", "stream.arrow", "file.arrow")
DOCUMENT_BYTES, WORD_BYTES = 4096, 64


def write(path: Path, megabytes: int) -> None:
    import numpy as np
    import pyarrow
    import pyarrow.parquet
    from xopen import xopen

    count = megabytes * 10**6 // DOCUMENT_BYTES
    words = np.full((count * DOCUMENT_BYTES // WORD_BYTES, WORD_BYTES), ord("0"), np.uint8)
    words[:, -5:-1] += np.random.default_rng(0).integers(10, size=(len(words), 4), dtype=np.uint8)
    words[:, -1] = ord(" ")
    documents = words.reshape(count, DOCUMENT_BYTES)
    if path.suffix not in (".parquet", ".arrow"):
        form = b"%s\n\n" if path.suffix == ".txt" else b'{"text": "%s"}\n'
        with xopen(path, "wb", compresslevel=1, threads=0) as file:
            file.writelines(form % document.tobytes() for document in documents)
        return
    offsets = pyarrow.py_buffer(np.arange(count + 1) * DOCUMENT_BYTES)
    texts = pyarrow.LargeStringArray.from_buffers(count, offsets, pyarrow.py_buffer(documents))
    table = pyarrow.table({"text": texts})
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=count, compression="none")
        return
    new = pyarrow.ipc.new_stream if path.stem == "stream" else pyarrow.ipc.new_file
    with new(str(path), table.schema) as writer:
        writer.write_table(table)


def measure(name: str, megabytes: int) -> tuple[float, str]:
    """Return the peak resident megabytes, and a checksum of the .bin and .idx."""
    with tempfile.TemporaryDirectory() as folder:
        # In another process, since a child's peak starts at the size of its parent.
        writer = multiprocessing.get_context("spawn").Process(
            target=write, args=(Path(folder, name), megabytes)
        )
        writer.start()
        writer.join(600)
        flags = "--workers 1 --text-documents paragraph --tokenizer-type NullTokenizer --vocab-size 10000"
        paths = ["--input", f"{folder}/{name}", "--output-prefix", f"{folder}/out"]
        command = [sys.executable, "-m", "megatron.cli", "preprocess", *paths, *flags.split()]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit(f"Preprocessing {name} failed.")
        digest = hashlib.sha256()
        for path in sorted(Path(folder).glob("out*")):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6, digest.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--files", nargs="+", choices=NAMES, default=NAMES)
    args = parser.parse_args()
    print("Peak MB for a corpus of", ", ".join(f"{size} MB" for size in args.megabytes))
    outputs = set()
    for name in args.files:
        peaks, digests = zip(*(measure(name, size) for size in args.megabytes), strict=True)
        outputs.add(digests)
        print(f"{name:<14}", *(f"{peak:6.0f}" for peak in peaks), flush=True)
    if len(outputs) > 1:
        sys.exit("The formats gave different token files.")
    print("Every format gave the same .bin and .idx.")


if __name__ == "__main__":
    main()
