"""Check and time every kernel on this GPU. The same as `megatron gpu-check`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron.cli import main

if __name__ == "__main__":
    main(["gpu-check", *sys.argv[1:]])
