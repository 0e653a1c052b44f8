"""Convert weights to and from Hugging Face, and from NVIDIA's Megatron-LM. The same as `megatron convert`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from megatron.cli import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
