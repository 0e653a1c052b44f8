"""Two one-thread ranks with DP=2 and with EP=2, against two independent one-thread runs at the same time.

Every rank runs four micro-batches a step. The contenders take turns.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median

from benchmarks import _runs

MICROBATCHES = 4
LAYOUTS = {"DP=2": "", "EP=2": "--expert-model-parallel-size 2"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="fine")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each run")
    args = parser.parse_args()
    model = _runs.models()[args.model]
    batch = MICROBATCHES * model["batch_size"]
    shares: dict[str, list[float]] = {name: [] for name in LAYOUTS}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as together:
        flags = _runs.flags_on_random_tokens(model, Path(folder))
        flags += ["--train-iters", str(_runs.WARM_UP_STEPS + args.steps), "--global-batch-size"]
        for _ in range(args.rounds):
            runs = together.map(lambda _: _runs.pretrain([*flags, batch], threads=1), range(2))
            independent = fmean(run.median_step for run in runs)
            for name, layout in LAYOUTS.items():
                run = _runs.pretrain([*flags, 2 * batch, *layout.split()], ranks=2, threads=1)
                shares[name].append(independent / run.median_step)
    for name, values in shares.items():
        rounds = ", ".join(f"{value:.0%}" for value in values)
        print(f"{name}: {median(values):.0%} of independent runs; by round {rounds}")


if __name__ == "__main__":
    main()
