"""Chooses a tokenizer class by `--tokenizer-type`."""

from typing import Any

from megatron.core._base.errors import UserError
from megatron.core.tokenizers import _libraries

_SENTENCE_PIECE = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")


def build_tokenizer(args: Any) -> _libraries.MegatronTokenizer:
    """Build the tokenizer of checked flags."""
    if args.tokenizer_type == "NullTokenizer":
        return _libraries.NullTokenizer(args.vocab_size)
    if args.tokenizer_type == "GPT2BPETokenizer":
        return _libraries.GPT2BPETokenizer(args.vocab_file, args.merge_file)
    if args.tokenizer_type == "HuggingFaceTokenizer":
        return _libraries.HuggingFaceTokenizer(args.tokenizer_model, args.trust_remote_code)
    if args.tokenizer_type in _SENTENCE_PIECE:
        return _libraries.SentencePieceTokenizer(args.tokenizer_model)
    raise UserError(f"--tokenizer-type {args.tokenizer_type} is not supported; --help lists those that are.")
