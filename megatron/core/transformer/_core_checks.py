"""Sinks and the search for the largest logit happen in `core_attention`. These see that none is left out."""

from functools import partial
from typing import Any

import torch
from torch import nn

from megatron.core._base.errors import UserError
from megatron.core.transformer._qk_clip import LargestLogits
from megatron.core.transformer._settings.attention import watches_logits
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.transformer_config import TransformerConfig


def require_capable_core(attention: Any) -> None:
    """Refuse the settings that a user's own code would pass over, now or in the first pass that does."""
    config, core = attention.config, attention.core_attention
    flags = _flags_by_attribute(config)
    for attribute, flag in flags.items():
        if not hasattr(core, attribute):
            raise UserError(
                f"{type(core).__name__} does not implement {flag}. Drop the flag, or subclass "
                "DotProductAttention and call its forward."
            )
    if flags and isinstance(core, DotProductAttention) and (is_own(attention) or is_own(core)):
        vars(core)["is_awaited"] = True
        attention.register_forward_hook(partial(_require_our_forward, " and ".join(flags.values())))
    if config.qk_clip and isinstance(core.largest_logits, LargestLogits):
        attention.register_forward_pre_hook(_require_the_last_clip)


def is_own(part: nn.Module) -> bool:
    """Say whether a part's `forward` is the user's."""
    return not type(part).forward.__module__.startswith("megatron.")


def _flags_by_attribute(config: TransformerConfig) -> dict[str, str]:
    """List the flags that the core has to implement, by the attribute that shows that it does."""
    flags = {}
    if config.softmax_type != "vanilla":
        flags["softmax_offset"] = f"--softmax-type {config.softmax_type}"
    if watches_logits(config):
        flags["largest_logits"] = "--qk-clip" if config.qk_clip else "--log-max-attention-logit"
    return flags


def _require_our_forward(flags: str, attention: Any, *_: Any) -> None:
    core = attention.core_attention
    if core.is_awaited:
        raise UserError(
            f"{type(attention).__name__} with the core {type(core).__name__} did not call "
            f"DotProductAttention.forward, so it would ignore {flags}. Call that, or drop the flag."
        )


def _require_the_last_clip(attention: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        attention.core_attention.largest_logits.notice_a_step(next(attention.parameters()))
