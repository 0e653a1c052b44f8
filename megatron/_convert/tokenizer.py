"""Carries a model's tokenizer as files, which are copied and not loaded.

`save_pretrained` would make every export need `transformers`, which a machine that trains may not have.
"""

import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron._convert import sentencepiece_json
from megatron.core._base.errors import UserError
from megatron.core.dist_checkpointing._format import read_json
from megatron.core.tokenizers import MegatronTokenizer, _libraries
from megatron.core.tokenizers._folders import files_of_own_code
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
INSTALL = "pip install transformers protobuf"
_ONLY_IN_VERSION_5 = ("backend", "is_local", "local_files_only", "model_specific_special_tokens")
MORE_TEMPLATES = "additional_chat_templates/*.jinja"
_HF = "HuggingFaceTokenizer"


@dataclass(frozen=True)
class Tokenizer:
    kind: str = "NullTokenizer"
    files: Mapping[str, Path] = field(default_factory=dict)
    """By their names in a Hugging Face folder."""
    size: int | None = None
    """Its number of tokens, where that is known."""

    @property
    def is_code(self) -> bool:
        return any(name.endswith(".py") for name in self.files)

    def class_name(self) -> str | None:
        if not self.files:
            return None
        path = self.files.get("tokenizer_config.json")
        config = read_json(path) if path else {}
        return config.get("tokenizer_class", self.kind)

    def load(self, trust_remote_code: bool) -> MegatronTokenizer:
        """Build it as a run does from a checkpoint."""
        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder))
            paths: dict[str, Any] = {
                flag: str(Path(folder, name)) for flag, name in saved_paths(self.kind).items()
            }
            return build_tokenizer(TokenizerConfig(self.kind, **paths, trust_remote_code=trust_remote_code))

    def save(self, folder: Path) -> None:
        _copy(self.files, folder / "tokenizer" if self.kind == _HF else folder)

    def export(self, folder: Path) -> dict[str, Any]:
        """Write it for `AutoTokenizer`. Return the ids that `config.json` should name."""
        _copy(self.files, folder)
        if self.kind == "NullTokenizer":
            return {"eos_token_id": self.size and self.size - 1}
        if self.kind == _HF:
            _spell_for_both_versions(folder)
            return special_ids(folder)
        config: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        if self.kind == "GPT2BPETokenizer":
            pairs = _libraries.GPT2BPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"))
            # Without this file, the model's family would choose how text is split.
            (folder / "tokenizer.json").write_text(pairs.definition(), "utf-8")
            special = pairs.special_tokens
        else:
            special = _libraries.SentencePieceTokenizer(str(folder / "tokenizer.model")).special_tokens
            if definition := sentencepiece_json.definition(folder / "tokenizer.model", INSTALL):
                (folder / "tokenizer.json").write_text(json.dumps(definition), "utf-8")
            config["split_special_tokens"] = True  # SentencePiece reads "</s>" as text.
        config |= {role: token.text for role, token in special.items()}
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), "utf-8")
        return {f"{role}_id": special[role].id for role in ("bos_token", "eos_token") if role in special}


def in_folder(folder: Path, size: int | None = None) -> Tokenizer | None:
    """Find the Hugging Face tokenizer in `folder`."""
    files = {name: folder / name for name in FILES if (folder / name).is_file()}
    code = files_of_own_code(folder)
    if not (files.keys() & VOCABULARIES or code):
        return None
    files |= code | {f"{path.parent.name}/{path.name}": path for path in folder.glob(MORE_TEMPLATES)}
    is_qwen3_5 = str(_json(folder / "config.json").get("model_type")).startswith("qwen3_5")
    if is_qwen3_5 or "tokenizer_class" not in _json(folder / "tokenizer_config.json"):
        # The model's type then chooses the class. Qwen3.5's files name Qwen2's, which splits marks otherwise.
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


def checked(kind: str, paths: Mapping[str, Any], trust_remote_code: bool = False) -> Tokenizer:
    """Collect the files as `from_paths` does, and load them once to check and to count the tokens."""
    flags = TokenizerConfig(tokenizer_type=kind, **paths, trust_remote_code=trust_remote_code)
    return from_paths(kind, paths, build_tokenizer(flags).vocab_size)


def saved_paths(kind: str) -> dict[str, str]:
    """Give the path flags that rebuild what `Tokenizer.save` wrote, relative to its folder."""
    return getattr(_libraries, kind, _libraries.SentencePieceTokenizer).saved_paths


def _copy(files: Mapping[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def _json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _spell_for_both_versions(folder: Path) -> None:
    """Rewrite what only version 5 of `transformers` reads in the files that it saves."""
    path = folder / "tokenizer_config.json"
    saved = _json(path)
    config = {name: value for name, value in saved.items() if name not in _ONLY_IN_VERSION_5}
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config != saved:
        path.write_text(json.dumps(config, indent=2, ensure_ascii=False), "utf-8")


def special_ids(folder: Path) -> dict[str, Any]:
    roles = _json(folder / "special_tokens_map.json") | _json(folder / "tokenizer_config.json")
    ids = {
        token["content"]: token["id"] for token in _json(folder / "tokenizer.json").get("added_tokens", [])
    }
    texts = {role: roles.get(role) for role in ("bos_token", "eos_token")}
    return {
        f"{role}_id": ids.get(text["content"] if isinstance(text, dict) else text)
        for role, text in texts.items()
    }
