"""A SentencePiece model as a `tokenizer.json`.

Left to convert a `.model` file itself, each version of `transformers` gives other ids, and none the same as
SentencePiece for all texts.
"""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron.core._base.errors import require

_SPACE = "\u2581"
_UNIGRAM, _BPE = 1, 2
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4


def definition(path: Path, install: str) -> dict[str, Any] | None:
    """Return None for the models of words or characters, which `tokenizers` cannot express."""
    require("google.protobuf", needed_for="Exporting a SentencePiece tokenizer", install=install)
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    if proto.trainer_spec.model_type not in (_UNIGRAM, _BPE):
        return None
    whole = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
    added = [
        {"id": number, "content": piece.piece, "special": True, "normalized": False} | whole
        for number, piece in enumerate(proto.pieces)
        if piece.type in (_UNKNOWN, _CONTROL)
    ]
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": list(_normalizers(proto.normalizer_spec))},
        "pre_tokenizer": _user_symbols(proto),
        "decoder": {"type": "Sequence", "decoders": list(_decoders(proto.normalizer_spec))},
        "model": _model(proto),
    }


def _replace(pattern: dict[str, str], content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _normalizers(spec: Any) -> Iterator[dict[str, Any]]:
    if spec.precompiled_charsmap:
        yield {
            "type": "Precompiled",
            "precompiled_charsmap": base64.b64encode(spec.precompiled_charsmap).decode(),
        }
    if spec.remove_extra_whitespaces:
        yield _replace({"Regex": r"\A +| +\z| (?= )"}, "")
    if spec.add_dummy_prefix:
        yield {"type": "Prepend", "prepend": _SPACE}
    yield _replace({"String": " "}, _SPACE)


def _user_symbols(proto: Any) -> dict[str, Any] | None:
    """Split off the user's symbols: whole, the longest first, and never merged with their neighbours."""
    symbols = sorted(
        (piece.piece for piece in proto.pieces if piece.type == _USER_DEFINED), key=len, reverse=True
    )
    if not symbols:
        return None
    pattern = "|".join("".join(f"\\x{{{ord(character):x}}}" for character in symbol) for symbol in symbols)
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _decoders(spec: Any) -> Iterator[dict[str, Any]]:
    yield _replace({"String": _SPACE}, " ")
    yield {"type": "ByteFallback"}
    yield {"type": "Fuse"}
    if spec.add_dummy_prefix:
        yield {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def _model(proto: Any) -> dict[str, Any]:
    trainer, pieces = proto.trainer_spec, proto.pieces
    if trainer.model_type == _UNIGRAM:
        never = 100 * min(piece.score for piece in pieces) - 100  # Text does not spell a control token.
        scores = [[p.piece, p.score if p.type in (_NORMAL, _USER_DEFINED) else never] for p in pieces]
        return {
            "type": "Unigram",
            "vocab": scores,
            "unk_id": trainer.unk_id,
            "byte_fallback": trainer.byte_fallback,
        }
    ids = {piece.piece: number for number, piece in enumerate(pieces)}
    by_score = sorted((piece for piece in pieces if piece.type == _NORMAL), key=lambda piece: -piece.score)
    normal = {piece.piece for piece in by_score}
    # SentencePiece joins whichever neighbours make the best piece, so every way to cut a piece is a merge.
    merges = [
        [text[:cut], text[cut:]]
        for text in (piece.piece for piece in by_score)
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in normal and text[cut:] in normal
    ]
    return {
        "type": "BPE",
        "vocab": ids,
        "merges": merges,
        "unk_token": pieces[trainer.unk_id].piece,
        "fuse_unk": True,
        "byte_fallback": trainer.byte_fallback,
        "ignore_merges": any(piece.type == _USER_DEFINED for piece in pieces),
    }
