"""Carries a model's tokenizer as files, which are copied and not loaded.

`save_pretrained` would make every export need `transformers`, which a machine that trains may not have.
"""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core.dist_checkpointing._format import read_json
from megatron.core.tokenizers import _libraries
from megatron.training._flags.tokenizer import TokenizerConfig
from megatron.training.tokenizer import build_tokenizer

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
FILES = (
    *VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_HF = "HuggingFaceTokenizer"


@dataclass(frozen=True)
class Tokenizer:
    kind: str = "NullTokenizer"
    files: Mapping[str, Path] = field(default_factory=dict)
    """By their names in a Hugging Face folder."""
    size: int | None = None
    """Its number of tokens, where that is known."""

    def save(self, folder: Path) -> None:
        _copy(self.files, folder / "tokenizer" if self.kind == _HF else folder)

    def export(self, folder: Path) -> dict[str, Any]:
        """Write it for `AutoTokenizer`. Return the ids that `config.json` should name."""
        _copy(self.files, folder)
        if self.kind == "NullTokenizer":
            return {"eos_token_id": self.size and self.size - 1}
        if self.kind == _HF:
            return _special_ids(folder)
        if self.kind == "GPT2BPETokenizer":
            pairs = _libraries.GPT2BPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"))
            # Without this file, the model's family would choose how text is split.
            (folder / "tokenizer.json").write_text(pairs.definition(), "utf-8")
            special = pairs.special_tokens
        else:
            special = _libraries.SentencePieceTokenizer(str(folder / "tokenizer.model")).special_tokens
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        config |= {role: token.text for role, token in special.items()}
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), "utf-8")
        return {f"{role}_id": special[role].id for role in ("bos_token", "eos_token") if role in special}


def in_folder(folder: Path, size: int | None = None) -> Tokenizer | None:
    """Find the Hugging Face tokenizer in `folder`."""
    files = {name: folder / name for name in FILES if (folder / name).is_file()}
    if not files.keys() & VOCABULARIES:
        return None
    if "tokenizer_class" not in _json(folder / "tokenizer_config.json"):
        # The model's type then chooses the class.
        files |= {path.name: path for path in folder.glob("config.json")}
    return Tokenizer(_HF, files, size)


def from_paths(kind: str, paths: Mapping[str, Any], size: int | None) -> Tokenizer:
    """Collect the files that `paths` names. It has the values of the path flags that `kind` reads."""
    if kind != _HF:
        return Tokenizer(kind, {name: Path(paths[flag]) for flag, name in saved_paths(kind).items()}, size)
    if found := in_folder(Path(paths["tokenizer_model"]), size):
        return found
    raise UserError(
        f"{paths['tokenizer_model']} holds none of {', '.join(VOCABULARIES)}; give another folder."
    )


def checked(kind: str, paths: Mapping[str, Any]) -> Tokenizer:
    """Collect the files as `from_paths` does, and load them once to check and to count the tokens."""
    return from_paths(kind, paths, build_tokenizer(TokenizerConfig(tokenizer_type=kind, **paths)).vocab_size)


def saved_paths(kind: str) -> dict[str, str]:
    """Give the path flags that rebuild what `Tokenizer.save` wrote, relative to its folder."""
    return getattr(_libraries, kind, _libraries.SentencePieceTokenizer).saved_paths


def _copy(files: Mapping[str, Path], folder: Path) -> None:
    for name, path in files.items():
        folder.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)


def _json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _special_ids(folder: Path) -> dict[str, Any]:
    roles = _json(folder / "special_tokens_map.json") | _json(folder / "tokenizer_config.json")
    ids = {
        token["content"]: token["id"] for token in _json(folder / "tokenizer.json").get("added_tokens", [])
    }
    texts = {role: roles.get(role) for role in ("bos_token", "eos_token")}
    return {
        f"{role}_id": ids.get(text["content"] if isinstance(text, dict) else text)
        for role, text in texts.items()
    }
