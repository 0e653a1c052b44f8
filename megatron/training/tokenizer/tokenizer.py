"""Chooses a tokenizer class by `--tokenizer-type`."""

from typing import Any

from megatron.core._base.options import options
from megatron.core.tokenizers import MegatronTokenizer
from megatron.core.tokenizers._libraries import GPT2BPETokenizer, HuggingFaceTokenizer, SentencePieceTokenizer
from megatron.core.tokenizers._libraries import NullTokenizer as _NullTokenizer
from megatron.training._flags.tokenizer import TokenizerConfig

__all__ = ["_NullTokenizer", "build_tokenizer"]


def build_tokenizer(args: Any) -> MegatronTokenizer:
    """The tokenizer for `args`, any object with the tokenizer flags as attributes."""
    names = [field.name for field, _ in options(TokenizerConfig) if hasattr(args, field.name)]
    config: Any = TokenizerConfig(**{name: getattr(args, name) for name in names})
    if config.tokenizer_type == "NullTokenizer":
        return _NullTokenizer(config.vocab_size)
    if config.tokenizer_type == "GPT2BPETokenizer":
        return GPT2BPETokenizer(config.vocab_file, config.merge_file)
    if config.tokenizer_type == "HuggingFaceTokenizer":
        return HuggingFaceTokenizer(config.tokenizer_model, config.trust_remote_code)
    return SentencePieceTokenizer(config.tokenizer_model)
