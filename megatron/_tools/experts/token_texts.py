"""What one token stands for, as text."""

from functools import cache

from megatron.core.tokenizers import MegatronTokenizer

_KEPT_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED_BYTES = [byte for byte in range(256) if byte not in _KEPT_BYTES]
_BYTE_OF = {chr(byte): byte for byte in _KEPT_BYTES}
_BYTE_OF |= {chr(256 + place): byte for place, byte in enumerate(_MOVED_BYTES)}
"""The alphabet in which byte-level BPE spells its pieces."""


def of(tokenizer: MegatronTokenizer, token: int) -> str:
    """Give its text in mid-sentence, so with its leading space. A part of a character is shown as bytes."""
    if (pieces := _pieces(tokenizer)) is None:
        return str(token)
    piece, alone = pieces[token], tokenizer.detokenize([token])
    if "\N{REPLACEMENT CHARACTER}" in alone:
        if set(piece) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[letter] for letter in piece).decode("utf-8", "backslashreplace")
        return piece
    twice = tokenizer.detokenize([token, token])
    return (twice.removeprefix(alone) if twice.startswith(alone) else alone) or piece


@cache
def _pieces(tokenizer: MegatronTokenizer) -> list[str] | None:
    return tokenizer.pieces()
