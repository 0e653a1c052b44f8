"""What `pretrain` shares with the functions that it is given."""

from typing import Any

from megatron.core._base.errors import UserError
from megatron.core.timers import Timers
from megatron.core.tokenizers import MegatronTokenizer
from megatron.training._flags.args import Args

__all__ = ["destroy_global_vars", "get_args", "get_timers", "get_tokenizer", "set_args"]

running: dict[str, Any] = {}


def set_args(args: Args) -> None:
    running["args"] = args


def destroy_global_vars() -> None:
    """Forget the run's flags, tokenizer and timers."""
    running.clear()


def get_args() -> Args:
    """Give the run's checked flags, with `iteration` and `consumed_train_samples`."""
    return _get("args")


def get_tokenizer() -> MegatronTokenizer:
    return _get("tokenizer")


def get_timers() -> Timers:
    return _get("timers")


def _get(name: str) -> Any:
    if name not in running:
        raise UserError(f"The run has no {name} yet; call pretrain or initialize_megatron first.")
    return running[name]
