"""Tokenize JSON lines into a .bin/.idx pair. The same as `megatron preprocess`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron.cli import main

if __name__ == "__main__":
    main(["preprocess", *sys.argv[1:]])
