"""How time and memory grow with depth, experts, steps and data. Name the measurements to run."""

import argparse
import json
import random
import re
import sysconfig
import tempfile
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from statistics import median, quantiles

import numpy as np
import sentencepiece

from benchmarks import _runs

ROUNDS = 2


def _step_times(folder: Path, flag: str, values: list[int], fixed: str) -> dict[int, float]:
    """Time the variants in turns, and return the median milliseconds of each."""
    flags = [*_runs.flags_on_random_tokens(_runs.models()["fine"], folder), *fixed.split()]
    seconds: dict[int, list[float]] = {value: [] for value in values}
    for _ in range(ROUNDS):
        for value in values:
            seconds[value] += _runs.pretrain([*flags, "--train-iters", 7, flag, value]).step_seconds
    return {value: 1000 * median(times) for value, times in seconds.items()}


def layers(folder: Path) -> None:
    for count, ms in _step_times(folder, "--num-layers", [2, 4, 8, 16], "").items():
        print(f"{count:3} layers: {ms:.0f} ms a step")


def experts(folder: Path) -> None:
    times = _step_times(folder, "--num-experts", [8, 32, 64, 128, 256], "--moe-router-topk 4")
    for count, ms in times.items():
        print(f"top-4 of {count:3} experts: {ms:.0f} ms a step")


def sinkhorn(folder: Path) -> None:
    flags = _runs.flags_on_random_tokens(_runs.models()["fine"], folder)
    flags += """--num-layers 2 --micro-batch-size 1 --global-batch-size 1 --num-experts 8 --moe-router-topk 2
        --moe-router-load-balancing-type sinkhorn --moe-aux-loss-coeff 0 --lr 1e-3""".split()  # noqa: SIM905
    short, long = (_runs.pretrain([*flags, "--train-iters", steps]) for steps in (100, 1000))
    ms = [1000 * seconds for seconds in long.step_seconds]
    rounds = max(map(float, re.findall(r"sinkhorn_rounds: (\S+)", long.output)))
    print(
        f"1,000 Sinkhorn steps: median {median(ms):.1f} ms, 99th percentile {quantiles(ms, n=100)[-1]:.1f}, "
        f"slowest {max(ms):.1f}, at most {rounds:.0f} rounds; peak memory {short.peak_megabytes:.0f} MB "
        f"after 100 steps and {long.peak_megabytes:.0f} MB after 1,000"
    )


def launch(folder: Path) -> None:
    flags = [*_runs.flags_on_random_tokens(_runs.models()["fine"], folder), "--train-iters", 1]
    for ranks in (1, 2):
        start = datetime.now()
        output = _runs.pretrain([*flags, "--micro-batch-size", 8 // ranks], ranks).output
        logged = datetime.fromisoformat(re.findall(r"\[(.*?)\] iteration", output)[0])
        print(f"{ranks} ranks: {(logged - start).total_seconds():.1f} s from launch to the first log line")


def preprocess(folder: Path) -> None:
    code = "".join(
        path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    )
    lottery, corpus, prefix = random.Random(0), folder / "corpus.jsonl", folder / "tokenizer"
    texts = [code[start : start + 4000] for start in (lottery.randrange(len(code)) for _ in range(1000))]
    block = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    corpus.write_bytes(block)
    tools = _runs.ROOT / "tools"
    _runs.python(
        tools / "train_tokenizer.py", "--input", corpus, "--output-prefix", prefix, "--vocab-size", 8192
    )
    bare = sentencepiece.SentencePieceProcessor(model_file=f"{prefix}.model")
    tokenizer = "--tokenizer-type", "SentencePieceTokenizer", "--tokenizer-model", f"{prefix}.model"
    for megabytes in (50, 500):
        with corpus.open("wb") as file:
            file.writelines([block] * round(megabytes * 1e6 / len(block)))
        start = time.perf_counter()
        bare.encode(texts * 3, num_threads=2)
        bare_rate = 3 * len(block) / (time.perf_counter() - start)
        start = time.perf_counter()
        files = "--input", corpus, "--output-prefix", folder / "out"
        run = _runs.python(tools / "preprocess_data.py", *files, *tokenizer, "--workers", 2)
        rate = corpus.stat().st_size / (time.perf_counter() - start)
        print(
            f"{megabytes} MB on 2 workers: {rate / 1e6:.1f} MB/s, {rate / bare_rate:.2f} of the bare "
            f"tokenizer on 2 threads; largest process {run.peak_megabytes:.0f} MB"
        )


def index(folder: Path) -> None:
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import Split

    class Lengths:
        """Indexing reads only the lengths of the documents."""

        def __init__(self, tokens: int) -> None:
            self.sequence_lengths = np.random.default_rng(0).integers(1, 2000, tokens // 1000, np.int32)

        def __len__(self) -> int:
            return len(self.sequence_lengths)

    for tokens in (10**9, 10**10):
        source = Lengths(tokens)
        start = time.perf_counter()
        config = GPTDatasetConfig(1, 4096, path_to_cache=str(folder), tokenizer=object())
        dataset = GPTDataset(source, None, np.arange(len(source), dtype=np.int32), None, Split.train, config)
        print(f"{tokens:,} tokens: {len(dataset):,} samples indexed in {time.perf_counter() - start:.1f} s")


MEASUREMENTS: list[Callable[[Path], None]] = [layers, experts, sinkhorn, launch, preprocess, index]


def main() -> None:
    by_name = {measurement.__name__: measurement for measurement in MEASUREMENTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", nargs="+", choices=by_name)
    for name in parser.parse_args().measurements:
        with tempfile.TemporaryDirectory() as folder:
            by_name[name](Path(folder))


if __name__ == "__main__":
    main()
