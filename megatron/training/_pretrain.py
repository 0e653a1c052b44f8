"""`megatron pretrain`, which `pretrain_gpt.py` runs."""

from collections.abc import Sequence
from typing import Any

from megatron.training import _gpt, initialize, training
from megatron.training._flags import validation
from megatron.training._plan import out_of_memory
from megatron.training.global_vars import get_args


def main(argv: Sequence[str]) -> None:
    args = initialize._checked(validation.read(argv), _gpt.DataFiles)
    training._run(args, _gpt.datasets, _model_provider, _gpt.forward_step)


def _model_provider(pre_process: bool, post_process: bool, vp_stage: int | None, config: Any) -> Any:
    if not vp_stage:
        out_of_memory.require_room(get_args())
    return _gpt.model_provider(pre_process, post_process, vp_stage, config)
