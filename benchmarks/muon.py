"""Muon against AdamW on a text of your own, with a small character-level MoE.

`tokens` tunes each one's learning rate on a grid that grows until its best is not at an edge. The better
optimizer then trains for fewer and fewer steps, each time with a whole schedule, until it has lost its lead.
`time` gives Muon's share of a step. The contenders take turns.
"""

import argparse
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import _runs
from examples.characters import write_tokens

LENGTH, BATCH, EVAL_BATCHES = 64, 32, 50
RECIPE = f"""
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --position-embedding-type rope --swiglu
    --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights
    --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 128 --moe-aux-loss-coeff 0.01
    --seq-length {LENGTH} --max-position-embeddings {LENGTH} --micro-batch-size {BATCH}
    --hidden-dropout 0 --attention-dropout 0 --tokenizer-type NullTokenizer
    --lr-decay-style cosine --lr-warmup-fraction 0.1 --adam-beta2 0.95 --weight-decay 0.1
""".split()
OPTIMIZERS = {"AdamW": "--optimizer adam", "Muon": "--optimizer muon --muon-extra-scale-factor 0.2"}
FIRST_GRID, MOST_EXTENSIONS = (0.005, 0.01, 0.02), 6
SHORTER = 0.8
"""The length of each shortened run, as a share of the one before."""
MOST_SHORTENINGS = 8
TIMED_STEPS, ROUNDS, MICROBATCHES = 7, 3, (1, 8)


def final_loss(data: Sequence[object], optimizer: str, steps: int, lr: float) -> float:
    """Train with a whole schedule. Every run is evaluated on the same batches."""
    flags = [*RECIPE, *data, *OPTIMIZERS[optimizer].split(), "--train-iters", steps]
    flags += ["--lr", lr, "--min-lr", lr / 10, "--eval-iters", EVAL_BATCHES, "--eval-interval", 10**9]
    output = _runs.pretrain(flags, threads=1).output
    loss = float(re.findall(r"validation loss at .*? lm loss value: (\S+)", output)[-1])
    print(f"{optimizer:6} lr {lr:<8g} {steps * BATCH * LENGTH:>10,} tokens   loss {loss:.4f}", flush=True)
    return loss


def tune(loss_at: Callable[[float], float]) -> tuple[float, float]:
    """Return the lowest loss and its learning rate."""
    losses = {lr: loss_at(lr) for lr in FIRST_GRID}
    for _ in range(MOST_EXTENSIONS):
        best = min(losses, key=losses.__getitem__)
        if min(losses) < best < max(losses):
            return losses[best], best
        further = best * 2 if best == max(losses) else best / 2
        losses[further] = loss_at(further)
    sys.exit("The best learning rate is still at the edge of the grid; change FIRST_GRID.")


def steps_to_reach(target: float, steps: int, loss: float, loss_after: Callable[[int], float]) -> float:
    """Interpolate, in the logarithm of the steps, between the two runs on either side of `target`."""
    for _ in range(MOST_SHORTENINGS):
        fewer = round(SHORTER * steps)
        worse = loss_after(fewer)
        if worse >= target:
            return float(np.exp(np.interp(target, [loss, worse], np.log([steps, fewer]))))
        steps, loss = fewer, worse
    sys.exit(f"It still reaches {target:.4f} in {steps} steps; raise --steps.")


def compare_tokens(data: Sequence[object], steps: int) -> None:
    tuned = {name: tune(partial(final_loss, data, name, steps)) for name in OPTIMIZERS}
    better, worse = sorted(tuned, key=tuned.__getitem__)
    (loss, lr), (target, _) = tuned[better], tuned[worse]
    needed = steps_to_reach(target, steps, loss, partial(final_loss, data, better, lr=lr))
    print(
        f"For a loss of {target:.4f}, {worse} needs {steps * BATCH * LENGTH:,} tokens and {better} "
        f"{needed * BATCH * LENGTH:,.0f}: {steps / needed:.2f} times fewer."
    )


def compare_time(data: Sequence[object]) -> None:
    common = [*RECIPE, *data, "--lr", 0.01, "--train-iters", _runs.WARM_UP_STEPS + TIMED_STEPS]
    common += ["--eval-iters", 0, "--log-interval", 1, "--timing-log-level", 1]
    for microbatches in MICROBATCHES:
        flags = [*common, "--global-batch-size", microbatches * BATCH]
        shares, ratios = [], []
        for _ in range(ROUNDS):
            adamw, muon = (_runs.pretrain([*flags, *own.split()], threads=1) for own in OPTIMIZERS.values())
            timer = re.findall(r"optimizer-muon \.+: \(([\d.]+)", muon.output)[_runs.WARM_UP_STEPS :]
            shares.append(median(map(float, timer)) / 1000 / muon.median_step)
            ratios.append(muon.median_step / adamw.median_step)
        tokens = microbatches * BATCH * LENGTH
        print(
            f"{tokens:>6,} tokens a step: orthogonalising is {median(shares):.1%} of it, "
            f"and it takes {median(ratios):.2f} times AdamW's ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--parts", nargs="+", choices=("tokens", "time"), default=["tokens", "time"])
    parser.add_argument("--steps", type=int, default=300, help="of each run on the grid")
    parser.add_argument("--seed", type=int, default=1234)
    args = parser.parse_args()
    try:
        text = args.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"{args.text} cannot be read as UTF-8 text: {error}")
    if len(text) < 10 * BATCH * LENGTH:
        parser.error(f"{args.text} has {len(text)} characters; give at least {10 * BATCH * LENGTH}.")
    with tempfile.TemporaryDirectory() as folder:
        data = [*write_tokens(text, Path(folder)), "--seed", args.seed]
        if "tokens" in args.parts:
            compare_tokens(data, args.steps)
        if "time" in args.parts:
            compare_time(data)


if __name__ == "__main__":
    main()
