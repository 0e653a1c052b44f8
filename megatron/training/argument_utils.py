"""What Megatron's scripts hand to `pretrain`. Every setting stays on `args`."""

from typing import Any, NoReturn

from megatron.core._base.errors import UserError
from megatron.training._flags.args import Args

__all__ = ["gpt_config_from_args", "pretrain_cfg_container_from_args"]

_WAY_OUT = "Give the flag of that name, or pass pretrain a model_provider."


class _ModelOfTheFlags:
    """Stands for the model of `pretrain_gpt.py`. It has no fields, so that no change to one is lost."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"The result of gpt_config_from_args has no {name}. {_WAY_OUT}")

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise UserError(f"{name} cannot be set on the result of gpt_config_from_args. {_WAY_OUT}")


def gpt_config_from_args(args: Args) -> object:
    """Name the model that the flags describe, for `pretrain_cfg_container_from_args`."""
    return _ModelOfTheFlags()


def pretrain_cfg_container_from_args(args: Args, model_cfg: object = None) -> Args:
    """Return the first argument of `pretrain`, which here is `args` itself."""
    if not isinstance(model_cfg, _ModelOfTheFlags | None):
        raise UserError(
            f"A model_cfg of the type {type(model_cfg).__name__} is not supported. Give the result of "
            "gpt_config_from_args, or pass pretrain a model_provider."
        )
    return args
