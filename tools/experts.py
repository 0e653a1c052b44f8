"""Show what the routers have learned. The same as `megatron experts`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron.cli import main

if __name__ == "__main__":
    main(["experts", *sys.argv[1:]])
