"""Where the wall time of a whole CPU training step goes, for one of the peer's models."""

import argparse
import contextlib
import io
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import _runs
from megatron import cli
from megatron.core._kernels import _cpp
from megatron.core.optimizer import MegatronOptimizer

DENSE, OTHER_KERNELS, REST = "dense GEMMs", "our other kernels", "Python and small torch operations"
PARTS = {
    "experts": "experts",
    "multiply": DENSE,
    "attention": "attention",
    "sum_of_squares": "gradient norm and AdamW",
    "adamw": "gradient norm and AdamW",
}


def after(owner: object, name: str, report: Callable[[float, Any], None]) -> None:
    """Follow each call of the function with report(its seconds, its first argument)."""
    function = getattr(owner, name)

    def timed(*arguments: Any, **keywords: Any) -> Any:
        start = perf_counter()
        result = function(*arguments, **keywords)
        report(perf_counter() - start, arguments[0])
        return result

    setattr(owner, name, timed)


def profile(flags: list[str]) -> list[dict[str, float]]:
    """Measure the seconds of each part, in each step after the warm-up."""
    steps: list[dict[str, float]] = [defaultdict(float)]
    ends = [perf_counter()]

    def add(part: str, seconds: float) -> None:
        steps[-1][part] += seconds

    def end_step(*_: Any) -> None:
        ends.append(perf_counter())
        add(REST, ends[-1] - ends[-2] - sum(steps[-1].values()))
        steps.append(defaultdict(float))

    after(_cpp, "run", lambda s, kernel: add(PARTS.get(kernel.removesuffix("_backward"), OTHER_KERNELS), s))
    for owner, name in (torch, "mm"), (F, "linear"), (torch.Tensor, "addmm_"):
        after(owner, name, lambda seconds, _: add(DENSE, seconds))
    after(MegatronOptimizer, "step", end_step)
    with contextlib.redirect_stdout(io.StringIO()):
        cli.main(["pretrain", *flags])
    return steps[_runs.WARM_UP_STEPS : -1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=_runs.models())
    model = _runs.models()[parser.parse_args().model]
    with tempfile.TemporaryDirectory() as folder:
        steps = profile(_runs.flags_on_random_tokens(model, Path(folder)))
    seconds = {part: median(step[part] for step in steps) for part in steps[0]}
    for part, spent in sorted(seconds.items(), key=lambda item: -item[1]):
        print(f"{part:34} {1000 * spent:4.0f} ms {spent / sum(seconds.values()):4.0%}")


if __name__ == "__main__":
    main()
