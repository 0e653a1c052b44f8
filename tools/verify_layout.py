"""Prove that a parallel layout trains the same model as one process. The same as `megatron verify-layout`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron.cli import main

if __name__ == "__main__":
    main(["verify-layout", *sys.argv[1:]])
