"""Evaluate a checkpoint on whole data sets, or on benchmarks. The same as `megatron evaluate`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
