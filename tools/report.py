"""Draw runs as one HTML page. The same as `megatron report`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron.cli import main

if __name__ == "__main__":
    main(["report", *sys.argv[1:]])
