"""`megatron pretrain`, which `pretrain_gpt.py` runs."""

from collections.abc import Sequence

from megatron.training import _gpt, initialize, training
from megatron.training._flags import validation


def main(argv: Sequence[str]) -> None:
    args = initialize._checked(validation.read(argv), _gpt.DataFiles)
    training._run(args, _gpt.datasets, _gpt.model_provider, _gpt.forward_step)
