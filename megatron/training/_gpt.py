"""The model and the step of `pretrain_gpt.py`."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from megatron.core import parallel_state
from megatron.core._base import hardware
from megatron.core._base.errors import UserError
from megatron.core._parallel import context_parallel
from megatron.core._parallel.document_mask import DocumentMask
from megatron.core._step import microbatches
from megatron.core._step.timing import timed
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt._builder import build_model
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.training.global_vars import get_timers

_TAKES_PADDING: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def model_provider(
    pre_process: bool, post_process: bool, vp_stage: int | None, config: GPTConfig
) -> GPTModel:
    return build_model(config, pre_process, post_process, vp_stage)


def forward_step(batches: Iterator[dict[str, Tensor]], model: Any) -> tuple[Tensor, Callable[..., Any]]:
    cp = parallel_state.get_context_parallel_group()
    with timed(get_timers(), "batch-generator", 2):
        given, device = next(batches), hardware.accelerator()
        batch = {
            name: context_parallel.own_tokens(tensor.to(device, non_blocking=True), 1, cp)
            for name, tensor in given.items()
            if name not in ("dataset_id", "document_starts")
        }
    mask = DocumentMask(given["document_starts"], cp, device) if "document_starts" in given else None
    keywords = {"labels": batch["labels"], "loss_mask": batch["loss_mask"]}
    if "padding_mask" in batch and takes_padding(model):
        keywords["padding_mask"] = batch["padding_mask"]
    with _of_conversations(given, batch).active():
        output = model(batch["tokens"], batch["position_ids"], mask, **keywords)
    return output, partial(_loss, batch["loss_mask"])


def _of_conversations(whole: dict[str, Tensor], own: dict[str, Tensor]) -> microbatches.Microbatch:
    """Add to the micro-batch what only chat data has. `whole` is on the host, so nothing waits for it."""
    if "positions_left" not in whole:
        return microbatches.current()
    loss_share = float(whole["loss_mask"].sum()) / max(int((~whole["padding_mask"]).sum()), 1)
    return replace(microbatches.current(), loss_share=loss_share, positions_left=own["positions_left"])


def takes_padding(model: nn.Module) -> bool:
    """Say whether there are routers to tell of padding. One of a user's own may have no argument for it."""
    if model not in _TAKES_PADDING:
        _TAKES_PADDING[model] = _routers_take_padding(model)
    return _TAKES_PADDING[model]


def _routers_take_padding(model: nn.Module) -> bool:
    layers = [module for module in model.modules() if isinstance(module, MoELayer)]
    for layer in layers:
        methods = [
            getattr(layer.router, name) for name in ("forward", "routing") if hasattr(layer.router, name)
        ]
        if all(map(_takes_two_arguments, methods)):
            continue
        if layer.config.moe_expert_capacity_factor is not None:
            raise UserError(
                f"{type(layer.router).__name__} cannot be told which tokens are padding, so they would "
                "take up --moe-expert-capacity-factor. Give its forward and routing a padding_mask=None, "
                "and pass it on."
            )
        return False
    return bool(layers)


def _takes_two_arguments(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind(None, None)
    except TypeError:
        return False
    return True


def _loss(loss_mask: Tensor, token_losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    total, tokens = (token_losses * loss_mask).sum(), loss_mask.sum()
    return total, tokens.int(), {"lm loss": torch.stack([total.detach(), tokens.to(total.dtype)])}
