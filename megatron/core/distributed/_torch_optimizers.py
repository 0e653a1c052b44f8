"""Keeps a torch optimizer from passing over weights whose gradients are split between ranks."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from megatron.core._base import stack_rows
from megatron.core._base.errors import UserError
from megatron.core._base.sharding import Placed

_MARK = "_key_of_split_gradient"


def refuse_for(parameters: Iterable[Placed]) -> None:
    """These never get a `.grad`, so the step would leave them as they are, without a word."""
    for placed in parameters:
        for parameter in stack_rows.as_shown(placed.tensor):
            vars(parameter)[_MARK] = placed.key
    _watch_all_steps()


@cache
def _watch_all_steps() -> None:
    register_optimizer_step_pre_hook(_refuse)


def _refuse(optimizer: Optimizer, *_: Any) -> None:
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if _MARK in vars(parameter) and parameter.grad is None:
            raise UserError(
                f"{type(optimizer).__name__} cannot update {vars(parameter)[_MARK]}, whose gradient is split "
                "between ranks. Use get_megatron_optimizer, or drop use_distributed_optimizer and the FSDP "
                "settings."
            )
