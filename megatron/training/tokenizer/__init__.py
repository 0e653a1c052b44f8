"""The tokenizer that a run's flags describe."""

from megatron.training.tokenizer.tokenizer import build_tokenizer

__all__ = ["build_tokenizer"]
