"""`megatron pretrain`, which `pretrain_gpt.py` runs."""

from collections.abc import Sequence

from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt._config import GPTConfig
from megatron.training import _gpt, initialize, training
from megatron.training._data import gpt_datasets
from megatron.training._flags import validation
from megatron.training._plan import out_of_memory
from megatron.training.global_vars import get_args


def main(argv: Sequence[str]) -> None:
    args = initialize.checked(validation.read(argv), gpt_datasets.DataFiles, validation.BuiltInModel)
    training.run(args, gpt_datasets.datasets, _model_provider, training.built_in_step(args))


def _model_provider(
    pre_process: bool, post_process: bool, vp_stage: int | None, config: GPTConfig
) -> GPTModel:
    if not vp_stage:
        out_of_memory.require_room(get_args())
    return _gpt.model_provider(pre_process, post_process, vp_stage, config)
