"""One class for each tokenizer library, behind one interface."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import sentencepiece

from megatron.core._base.errors import UserError, require
from megatron.core.tokenizers._chat import ChatTemplate
from megatron.core.tokenizers._folders import files_of_own_code, refuse_mistyped_path

_INSTALL_HF = "pip install transformers protobuf"


class SpecialToken(NamedTuple):
    text: str
    id: int


class MegatronTokenizer(ABC):
    """Declares what preprocessing, training and sampling need of a tokenizer."""

    vocab_size: int
    pad: int | None = None
    """The id that marks padding, if there is one that means nothing else."""
    saved_paths: ClassVar[dict[str, str]] = {}
    """The path settings that rebuild what `save` wrote, relative to its folder."""
    _eod: int | None

    @staticmethod
    def from_pretrained(
        tokenizer_path: str | None = None, metadata_path: dict[str, str] | None = None, **kwargs: Any
    ) -> "MegatronTokenizer":
        """Load with the library that `metadata_path` names, as in `{"library": "sentencepiece"}`."""
        library = metadata_path.get("library") if isinstance(metadata_path, dict) else None
        if library in ("null-text", "null"):
            return NullTokenizer(**kwargs)
        if library == "sentencepiece" and tokenizer_path:
            return SentencePieceTokenizer(tokenizer_path, **kwargs)
        if library == "huggingface" and tokenizer_path:
            return HuggingFaceTokenizer(tokenizer_path, **kwargs)
        raise UserError(
            f'metadata_path={metadata_path!r} is not supported. Give {{"library": "null-text"}} with '
            'vocab_size, or the library "sentencepiece" or "huggingface" with tokenizer_path.'
        )

    @property
    def eod(self) -> int:
        """Return the id that ends a document: the tokenizer's end-of-sequence token."""
        if self._eod is None:
            raise UserError("The tokenizer has no end-of-sequence token to end documents; use one that has.")
        return self._eod

    @property
    def special_tokens(self) -> dict[str, SpecialToken]:
        """List the tokens that stand for no text, by roles such as "bos_token"."""
        return {}

    @abstractmethod
    def tokenize(self, text: str) -> list[int]:
        """Return the ids of `text`, without an EOD."""

    @abstractmethod
    def detokenize(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, which may be a list, an array or a tensor."""

    def pieces(self) -> list[str] | None:
        """List the text of each id, if ids have one."""
        return None

    def checksum(self, count: int | None = None) -> str | None:
        """Identify the meaning of the first `count` ids, by default of all."""
        pieces = self.pieces()
        return None if pieces is None else hashlib.sha256(json.dumps(pieces[:count]).encode()).hexdigest()

    def chat_template(self) -> ChatTemplate:
        """Return what tokenizes conversations."""
        raise UserError(
            f"{type(self).__name__} has no chat template, which --sft needs. Use --tokenizer-type "
            "HuggingFaceTokenizer, with the --tokenizer-model of a chat model."
        )

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write what rebuilds this tokenizer offline."""


class NullTokenizer(MegatronTokenizer):
    """Reads text that is already ids, separated by spaces. The last id of the vocabulary is EOD."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = int(vocab_size)
        self._eod = self.vocab_size - 1

    def tokenize(self, text: str) -> list[int]:
        try:
            ids = [int(word) for word in text.split()]
        except ValueError as error:
            raise UserError(f"NullTokenizer reads only whole numbers separated by spaces: {error}") from None
        for token in min(ids, default=0), max(ids, default=0):
            if not 0 <= token < self.vocab_size:
                raise UserError(f"token id {token} is outside the vocabulary, --vocab-size {self.vocab_size}")
        return ids

    def detokenize(self, ids: Iterable[int]) -> str:
        return " ".join(str(int(token)) for token in ids)

    def save(self, folder: Path) -> None:
        """There is nothing to write."""


class SentencePieceTokenizer(MegatronTokenizer):
    """Wraps a SentencePiece model. Encoding adds no BOS."""

    saved_paths: ClassVar[dict[str, str]] = {"tokenizer_model": "tokenizer.model"}

    def __init__(self, path: str) -> None:
        self._model = sentencepiece.SentencePieceProcessor()
        try:
            self._model.LoadFromSerializedProto(Path(path).read_bytes())
        except (OSError, RuntimeError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else "Not a SentencePiece model"
            raise UserError(
                f"--tokenizer-model {path}: {reason}. Give a .model file, such as `megatron train-tokenizer` "
                "writes, or use --tokenizer-type HuggingFaceTokenizer for a Hugging Face name or folder."
            ) from None
        self.vocab_size = self._model.vocab_size()
        ids = {role: token.id for role, token in self.special_tokens.items()}
        self._eod, self.pad = ids.get("eos_token"), ids.get("pad_token")

    @property
    def special_tokens(self) -> dict[str, SpecialToken]:
        model = self._model
        ids = {"bos": model.bos_id(), "eos": model.eos_id(), "unk": model.unk_id(), "pad": model.pad_id()}
        return {
            f"{role}_token": SpecialToken(model.id_to_piece(number), number)
            for role, number in ids.items()
            if number >= 0
        }

    def tokenize(self, text: str) -> list[int]:
        return self._model.encode(text)

    def pieces(self) -> list[str]:
        return self._model.id_to_piece(list(range(self.vocab_size)))

    def detokenize(self, ids: Iterable[int]) -> str:
        return self._model.decode([int(token) for token in ids])

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.model").write_bytes(self._model.serialized_model_proto())


class GPT2BPETokenizer(MegatronTokenizer):
    """Applies GPT-2's byte-level BPE. Only encoding and decoding need the `tokenizers` package."""

    saved_paths: ClassVar[dict[str, str]] = {"vocab_file": "vocab.json", "merge_file": "merges.txt"}

    _END = "<|endoftext|>"

    def __init__(self, vocab_file: str, merge_file: str) -> None:
        self._source = f"--vocab-file {vocab_file} with --merge-file {merge_file}"
        try:
            self._vocab = json.loads(Path(vocab_file).read_text("utf-8-sig"))
            self.vocab_size, self._eod = max(self._vocab.values()) + 1, self._vocab.get(self._END)
            lines = Path(merge_file).read_text("utf-8-sig").splitlines()
            pairs = (line.split() for line in lines if line.strip() and not line.startswith("#version"))
            self._merges = [(left, right) for left, right in pairs]
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> UserError:
        return UserError(f"Cannot read {self._source} ({error}). Give a matching vocab.json and merges.txt.")

    @property
    def special_tokens(self) -> dict[str, SpecialToken]:
        if self._eod is None:
            return {}
        return dict.fromkeys(("bos_token", "eos_token"), SpecialToken(self._END, self._eod))

    def definition(self) -> str:
        """Describe this tokenizer as the text of a `tokenizer.json`."""
        matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        end = {"id": self._eod, "content": self._END, "special": True} | matching
        stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        definition = {
            "version": "1.0",
            "added_tokens": [] if self._eod is None else [end],
            "pre_tokenizer": stage,
            "decoder": stage,
            "model": {"type": "BPE", "vocab": self._vocab, "merges": self._merges},
        }
        return json.dumps(definition)

    @cached_property
    def _codec(self) -> Any:
        tokenizers = require("tokenizers", needed_for="Text with GPT2BPETokenizer", install=_INSTALL_HF)
        try:
            return tokenizers.Tokenizer.from_str(self.definition())
        except Exception as error:  # the library raises nothing narrower
            raise self._unreadable(error) from None

    def tokenize(self, text: str) -> list[int]:
        return self._codec.encode(text).ids

    def pieces(self) -> list[str]:
        return _by_id(self._vocab, self.vocab_size)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self._codec.decode([int(token) for token in ids], skip_special_tokens=False)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "vocab.json").write_text(json.dumps(self._vocab), "utf-8")
        merges = "".join(f"{left} {right}\n" for left, right in self._merges)
        (folder / "merges.txt").write_text(f"#version: 0.2\n{merges}", "utf-8")


class HuggingFaceTokenizer(MegatronTokenizer):
    """Wraps a `transformers` tokenizer, by name or folder. Encoding adds its special tokens, such as BOS."""

    saved_paths: ClassVar[dict[str, str]] = {"tokenizer_model": "tokenizer"}

    def __init__(self, path: str, trust_remote_code: bool = False) -> None:
        transformers = require("transformers", needed_for="HuggingFaceTokenizer", install=_INSTALL_HF)
        refuse_mistyped_path(path, f"--tokenizer-model {path}")
        # Kept in memory, since the folder may be a checkpoint that is pruned before the next save.
        self._own_code = {name: file.read_bytes() for name, file in files_of_own_code(Path(path)).items()}
        try:
            loaded = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
        except Exception as error:  # the hub, the file parsers and the converters each raise their own kinds
            raise UserError(
                f"--tokenizer-model {path} is not a Hugging Face name or folder that loads: {error}"
            ) from None
        self._tokenizer, self._eod = loaded, loaded.eos_token_id
        self.vocab_size = max(len(loaded), max(loaded.get_vocab().values()) + 1)
        others = [token for role, token in loaded.special_tokens_map.items() if role != "pad_token"]
        self.pad = None if loaded.pad_token in others else loaded.pad_token_id

    @property
    def special_tokens(self) -> dict[str, SpecialToken]:
        """Those without a role are listed under their text."""
        loaded = self._tokenizer
        texts = {
            token.content: token.content for token in loaded.added_tokens_decoder.values() if token.special
        }
        texts |= {role: text for role, text in loaded.special_tokens_map.items() if isinstance(text, str)}
        return {role: SpecialToken(text, loaded.convert_tokens_to_ids(text)) for role, text in texts.items()}

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, verbose=False)

    def pieces(self) -> list[str]:
        return _by_id(self._tokenizer.get_vocab(), self.vocab_size)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode([int(token) for token in ids], clean_up_tokenization_spaces=False)

    def chat_template(self) -> ChatTemplate:
        given = f"--tokenizer-model {self._tokenizer.name_or_path}"
        templates = self._tokenizer.chat_template
        if not templates or (isinstance(templates, dict) and "default" not in templates):
            raise UserError(
                f"{given} has no chat template, which --sft needs. Give the tokenizer of a chat model, or "
                "put a chat_template.jinja in a copy of this one's folder."
            )
        if not self._tokenizer.is_fast:
            raise UserError(
                f"{given} cannot say where its tokens lie in a text; --sft needs a tokenizer.json."
            )
        return ChatTemplate(self._tokenizer)

    def save(self, folder: Path) -> None:
        if not self._own_code:
            self._tokenizer.save_pretrained(folder / "tokenizer")
        for name, content in self._own_code.items():
            (folder / "tokenizer").mkdir(parents=True, exist_ok=True)
            (folder / "tokenizer" / name).write_bytes(content)


def _by_id(vocabulary: dict[str, int], size: int) -> list[str]:
    pieces = {number: piece for piece, number in sorted(vocabulary.items())}
    return [pieces.get(number, "") for number in range(size)]
