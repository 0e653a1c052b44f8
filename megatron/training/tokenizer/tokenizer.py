"""Checks the tokenizer flags, and builds their tokenizer."""

from typing import Any

from megatron.core._base.options import options
from megatron.core.tokenizers import MegatronTokenizer, _from_args
from megatron.core.tokenizers._libraries import NullTokenizer as _NullTokenizer
from megatron.training._flags.tokenizer import TokenizerConfig

__all__ = ["_NullTokenizer", "build_tokenizer"]


def build_tokenizer(args: Any) -> MegatronTokenizer:
    """Build the tokenizer for `args`, any object with the tokenizer flags as attributes."""
    names = [field.name for field, _ in options(TokenizerConfig) if hasattr(args, field.name)]
    return _from_args.build_tokenizer(TokenizerConfig(**{name: getattr(args, name) for name in names}))
