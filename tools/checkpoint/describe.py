"""Print what a checkpoint holds and check its sums. The same as `megatron describe`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from megatron.cli import main

if __name__ == "__main__":
    main(["describe", *sys.argv[1:]])
