"""Average the weights of checkpoints. The same as `megatron average`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron.cli import main

if __name__ == "__main__":
    main(["average", *sys.argv[1:]])
