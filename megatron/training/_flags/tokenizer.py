"""The tokenizer flags."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megatron.core._base.options import Config, option
from megatron.core._base.roles import Role
from megatron.training._flags import paths

if TYPE_CHECKING:
    from megatron.training._flags.args import Args

NEEDED_FLAGS = {
    "GPT2BPETokenizer": ("vocab_file", "merge_file"),
    "HuggingFaceTokenizer": ("tokenizer_model",),
    "SentencePieceTokenizer": ("tokenizer_model",),
    "GPTSentencePieceTokenizer": ("tokenizer_model",),
    "Llama2Tokenizer": ("tokenizer_model",),
    "NullTokenizer": ("vocab_size",),
}


def _check_sources(c: "Args") -> Iterator[str]:
    if missing := [name for name in NEEDED_FLAGS[c.tokenizer_type] if getattr(c, name) is None]:
        flags = " and ".join("--" + name.replace("_", "-") for name in missing)
        fitting = [kind for kind, needs in NEEDED_FLAGS.items() if all(getattr(c, name) for name in needs)]
        other = f"; the flags given suit {', '.join(fitting)}" if fitting else ""
        yield f"--tokenizer-type {c.tokenizer_type} needs {flags}{other}."


@dataclass
class TokenizerConfig(Config):
    """Tokenizer."""

    tokenizer_type: str = option(
        "GPT2BPETokenizer",
        "The kind of tokenizer. SFTTokenizer stands for HuggingFaceTokenizer.",
        role=Role.TOKENIZER,
        choices=tuple(NEEDED_FLAGS),
        parse=lambda word: "HuggingFaceTokenizer" if word == "SFTTokenizer" else word,
    )
    tokenizer_model: str | None = option(
        None,
        "A SentencePiece file, or a Hugging Face name or folder.",
        role=Role.TOKENIZER,
        per_machine=True,
        absolute=paths.or_hub_name,
    )
    vocab_file: str | None = option(
        None, "vocab.json, for GPT2BPETokenizer.", role=Role.TOKENIZER, per_machine=True, absolute=paths.plain
    )
    merge_file: str | None = option(
        None, "merges.txt, for GPT2BPETokenizer.", role=Role.TOKENIZER, per_machine=True, absolute=paths.plain
    )
    vocab_size: int | None = option(
        None,
        "Number of ids, for NullTokenizer. The last one ends documents.",
        role=Role.TOKENIZER,
        min=1,
        below=2**31,
    )
    trust_remote_code: bool = option(
        False, "Let a Hugging Face tokenizer run its own Python code.", role=Role.OPERATION
    )

    _rules = (_check_sources,)
