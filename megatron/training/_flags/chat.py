"""Flags for training on conversations."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role

if TYPE_CHECKING:
    from megatron.training._flags.args import Args


def _check_chat(c: "Args") -> Iterator[str]:
    if c.sft and (c.reset_attention_mask or c.reset_position_ids):
        yield (
            "--sft restarts attention and positions with each conversation, and --reset-attention-mask and "
            "--reset-position-ids would do so after each turn; drop them."
        )


@dataclass(kw_only=True)
class ChatFlags(Config):
    """Chat data."""

    sft: bool = option(
        False,
        'The data paths hold {"messages": [...]} rows. They are packed, with loss on the assistant only.',
        role=Role.DATA_ORDER,
    )
    sft_tokenizer_prompt_format: str = option(
        "default",
        "The format is the tokenizer's own template; for another, put a chat_template.jinja in its folder.",
        role=Role.OPERATION,
        unsupported=True,
    )

    _rules = (_check_chat,)


def imply(args: "Args") -> None:
    """Set what --sft stands for. Rows hold unequal numbers of assistant tokens, and each must count alike."""
    if args.sft:
        args.calculate_per_token_loss = True
        args.dataloader_inter_document_masking = True
