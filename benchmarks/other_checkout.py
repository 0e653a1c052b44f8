"""Whole training steps of this checkout against those of another, such as the last release.

The two take turns, each in a fresh process. Run `make extensions` in the other one first.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import _runs


def pretrain(checkout: Path, flags: list[str]) -> _runs.Measured:
    """Train with a checkout's script. Its folder leads Python's path, so it imports its own package."""
    run = _runs.python(checkout / "pretrain_gpt.py", *flags)
    if "experts: cpp" not in run.output:
        raise SystemExit(f"{checkout} did not use its C++ kernels. Run `make extensions` there.")
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--models", nargs="+", choices=_runs.models(), help="default: the Mixtrals")
    args = parser.parse_args()
    for name in args.models or _runs.mixtrals():
        model = _runs.models()[name]
        speeds, memory = [], []
        with tempfile.TemporaryDirectory() as folder:
            flags = _runs.flags_on_random_tokens(model, Path(folder))
            for _ in range(args.rounds):
                theirs, ours = pretrain(args.other, flags), pretrain(_runs.ROOT, flags)
                speeds.append(theirs.median_step / ours.median_step)
                memory.append(ours.peak_megabytes / theirs.peak_megabytes)
        print(
            f"{name}: speed {median(speeds):.3f}x ({min(speeds):.2f} to {max(speeds):.2f}), "
            f"memory {median(memory):.3f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
