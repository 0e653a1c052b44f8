"""The model and the step of `pretrain_gpt.py`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron.core import parallel_state
from megatron.core._base import hardware
from megatron.core._parallel import context_parallel
from megatron.core._parallel.document_mask import DocumentMask
from megatron.core._step.timing import timed
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt._builder import build_model
from megatron.core.models.gpt._config import GPTConfig
from megatron.training.global_vars import get_timers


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
    output = model(
        batch["tokens"], batch["position_ids"], mask, labels=batch["labels"], loss_mask=batch["loss_mask"]
    )
    return output, partial(_loss, batch["loss_mask"])


def _loss(loss_mask: Tensor, token_losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    total, tokens = (token_losses * loss_mask).sum(), loss_mask.sum()
    return total, tokens.int(), {"lm loss": torch.stack([total.detach(), tokens.to(total.dtype)])}
