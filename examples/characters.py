"""Character-level models of any text file: nanoGPT's CPU recipe, and MoEs of the same active size.

    python examples/characters.py tinyshakespeare.txt                  # All five models, and a plot
    python examples/characters.py tinyshakespeare.txt --models dense   # Only the published recipe

The first 90% of the text trains and the rest validates. The plot needs matplotlib.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

LENGTH, BATCH, MOST_EVAL_BATCHES, MOST_SECONDS = 64, 12, 200, 24 * 3600
RECIPE = f"""
    --num-layers 4 --num-attention-heads 4 --hidden-size 128 --disable-bias-linear
    --seq-length {LENGTH} --max-position-embeddings {LENGTH} --micro-batch-size {BATCH}
    --hidden-dropout 0 --attention-dropout 0 --tokenizer-type NullTokenizer
    --lr 1e-3 --min-lr 1e-4 --lr-decay-style cosine --lr-warmup-fraction 0.05
    --adam-beta2 0.99 --weight-decay 0.1
"""
EXPERTS = "--num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 256"
MODELS = {
    "dense": "--ffn-hidden-size 512",
    "aux-loss": f"{EXPERTS} --moe-aux-loss-coeff 0.01",
    "sinkhorn": f"{EXPERTS} --moe-router-load-balancing-type sinkhorn",
    "expert-bias": f"{EXPERTS} --moe-router-score-function sigmoid --moe-router-enable-expert-bias",
    "unbalanced": f"{EXPERTS} --moe-router-load-balancing-type none",
}


def write_tokens(text: str, folder: Path) -> list[object]:
    """Write token files, whose ids follow the sorted characters. Return the flags that train on them."""
    alphabet, ids = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    train, valid = np.split(ids, [int(0.9 * len(ids))])
    flags: list[object] = ["--vocab-size", len(alphabet)]
    for name, part in (("train", train), ("valid", valid)):
        builder = IndexedDatasetBuilder(f"{folder / name}.bin", DType.optimal_dtype(len(alphabet)))
        builder.add_document(part, [len(part)])
        builder.finalize(f"{folder / name}.idx")
        flags += [f"--{name}-data-path", folder / name]
    return [*flags, "--eval-iters", np.clip(len(valid) // (LENGTH * BATCH), 1, MOST_EVAL_BATCHES)]


def train(name: str, flags: list[object], folder: Path, threads: int) -> list[dict[str, Any]]:
    """Train a model, and return the metrics of each step."""
    log, metrics = folder / f"{name}.log", folder / f"{name}.jsonl"
    words = [*RECIPE.split(), *MODELS[name].split(), *flags, "--metrics-file", metrics]
    command = [sys.executable, "-m", "megatron.cli", "pretrain", *map(str, words)]
    print(f"Training {name}; its log is {log}", flush=True)
    with log.open("w") as file:
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        if subprocess.run(command, stdout=file, env=environment, timeout=MOST_SECONDS).returncode:
            sys.exit(f"Training {name} failed; see above.")
    return [json.loads(line) for line in metrics.read_text().splitlines()]


def final_load(steps: list[dict[str, Any]]) -> np.ndarray:
    """Return the load [layers, experts] of the last 5% of the steps, as multiples of an even share."""
    load = np.sum([[*step["expert load"].values()] for step in steps[-len(steps) // 20 :]], axis=0)
    return load / load.mean(1, keepdims=True)


def plot(runs: dict[str, list[dict[str, Any]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    losses, loads = figure.subplots(1, 2)
    for number, (name, steps) in enumerate(runs.items()):
        evaluated = {
            step["iteration"]: step["validation"]["lm loss"] for step in steps if "validation" in step
        }
        losses.plot([*evaluated], [*evaluated.values()], ".-", color=f"C{number}", label=name)
        if "expert load" in steps[-1]:
            loads.plot(np.sort(final_load(steps), axis=None)[::-1], ".-", color=f"C{number}")
    losses.set(xlabel="step", ylabel="validation loss, nats a character")
    losses.legend()
    loads.set(xlabel="experts of all layers, busiest first", ylabel="final load, over an even share")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1337)
    parser.add_argument("--out", type=Path, default=Path("runs/characters"))
    args = parser.parse_args()
    try:
        text = args.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"{args.text} cannot be read as UTF-8 text: {error}")
    if len(text) < 20 * LENGTH:
        parser.error(f"{args.text} has {len(text)} characters; give at least {20 * LENGTH}.")
    args.out.mkdir(parents=True, exist_ok=True)
    flags = [*write_tokens(text, args.out), "--seed", args.seed, "--train-iters", args.steps]
    flags += ["--eval-interval", max(args.steps // 8, 1)]
    cores = os.cpu_count() or 1
    at_once = min(cores, len(args.models))
    with ThreadPoolExecutor(at_once) as pool:
        results = pool.map(lambda name: train(name, flags, args.out, cores // at_once), args.models)
        runs = dict(zip(args.models, results, strict=True))
    for name, steps in runs.items():
        line = f"{name:12} validation loss {steps[-1]['validation']['lm loss']:.3f}"
        if "expert load" in steps[-1]:
            line += f", expert load from {final_load(steps).min():.2f} to {final_load(steps).max():.2f}"
        print(line)
    if len(runs) > 1:
        plot(runs, args.out / "comparison.png")
        print(f"Wrote {args.out / 'comparison.png'}")


if __name__ == "__main__":
    main()
