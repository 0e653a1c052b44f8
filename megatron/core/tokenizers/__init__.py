"""Text to token ids and back."""

from megatron.core.tokenizers._libraries import MegatronTokenizer

__all__ = ["MegatronTokenizer"]
