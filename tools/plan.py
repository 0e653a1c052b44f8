"""Plan a run: its batch, parameters, memory and traffic. The same as `megatron plan`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron.cli import main

if __name__ == "__main__":
    main(["plan", *sys.argv[1:]])
