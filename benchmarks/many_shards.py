"""How long a run on many shards takes to reach its first step, and how much memory it holds then.

python -m benchmarks.many_shards [--shards 100 1000] [--samples-per-shard 100000]

The shards differ in size and weight. Their `.bin` files are sparse, so they take little disk. Each start is a
new process; the first builds the indices, and the second finds them.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

LENGTH, BATCH, SAMPLES_PER_DOCUMENT = 64, 1000, 10
MODEL = f"""
    --num-layers 1 --hidden-size 16 --num-attention-heads 1 --seq-length {LENGTH}
    --max-position-embeddings {LENGTH}
    --micro-batch-size 50 --global-batch-size {BATCH} --lr 1e-3 --split 1 --eval-iters 0 --exit-interval 1
    --tokenizer-type NullTokenizer --vocab-size 100
"""
MOST_SECONDS = 3600


def write_shards(folder: Path, shards: int, samples: int) -> Path:
    generator, words = np.random.default_rng(0), []
    for number in range(shards):
        documents = int(samples / SAMPLES_PER_DOCUMENT * generator.uniform(0.5, 1.5))
        lengths = generator.integers(1, 2 * LENGTH * SAMPLES_PER_DOCUMENT, documents)
        with IndexedDatasetBuilder(f"{folder}/{number}.bin", np.uint8) as builder:
            builder._append(np.empty(0, np.uint8), lengths.tolist())
            builder.end_document()
            builder.finalize(f"{folder}/{number}.idx")
        os.truncate(f"{folder}/{number}.bin", int(lengths.sum()))
        words += [str(documents), f"{folder}/{number}"]
    (folder / "blend.txt").write_text(" ".join(words))
    return folder / "blend.txt"


def start(*flags: object) -> tuple[float, float]:
    """Return the seconds to the end of the first step, and the peak resident megabytes."""
    command = [sys.executable, "-m", "megatron.cli", "pretrain", *MODEL.split(), *map(str, flags)]
    began = time.perf_counter()
    with subprocess.Popen(["timeout", str(MOST_SECONDS), *command], stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout
        seconds = [time.perf_counter() - began for line in run.stdout if "] iteration" in line]
        _, status, usage = os.wait4(run.pid, 0)
    if status:
        sys.exit("The run failed.")
    return seconds[0], usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--samples-per-shard", type=int, default=100_000)
    args = parser.parse_args()
    print("| Shards | Samples | First start | Second start | Its peak memory |\n|---|---|---|---|---|")
    for shards, each in [(1, BATCH), *((shards, args.samples_per_shard) for shards in args.shards)]:
        with tempfile.TemporaryDirectory() as name:
            blend = write_shards(Path(name), shards, each)
            flags = "--data-args-path", blend, "--train-iters", shards * each // BATCH
            (first, _), (second, megabytes) = start(*flags), start(*flags)
        print(
            f"| {shards:,} | {shards * each:,} | {first:.1f} s | {second:.1f} s | {megabytes:,.0f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
