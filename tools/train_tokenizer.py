"""Train a SentencePiece tokenizer. The same as `megatron train-tokenizer`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron.cli import main

if __name__ == "__main__":
    main(["train-tokenizer", *sys.argv[1:]])
