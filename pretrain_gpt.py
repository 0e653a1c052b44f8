"""Train a GPT or Mixture-of-Experts model with Megatron's flags. The same as `megatron pretrain`."""

import sys

from megatron.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
