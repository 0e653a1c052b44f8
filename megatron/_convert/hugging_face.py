"""A folder that `transformers` saves and loads, read without that package and without running its code."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron._convert import tokenizer, weight_files
from megatron._convert.model import EMBEDDING, OUTPUT, Entry, Model, Part, require_same_tensors
from megatron.core._base.errors import UserError, require
from megatron.core.dist_checkpointing._format import read_json
from megatron.core.dist_checkpointing._ranks import reason
from megatron.core.models._families import own
from megatron.core.models._families.family import Family
from megatron.core.models._families.flags import config_of
from megatron.core.models._families.tables import FAMILIES, flags_of, text_model
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.tokenizers._folders import OWN_CODE_PATTERNS, refuse_mistyped_path
from megatron.training._messages import log

CONFIG, GENERATION = "config.json", "generation_config.json"
MODELLING_FILE = Path(__file__).with_name("modelling") / f"{own.MODULE}.py"
MODELLING_FILES = sorted(MODELLING_FILE.parent.glob(f"*_{own.KIND}.py"))
"""It and the files that it imports."""
SPECIAL_IDS, ABSENT_COPIES = "the tokenizer's special ids", "the tables that MTP's layers do not repeat"
"""What an import records beside its JSON files."""
_HEAD = "lm_head.weight"


def folder_of(name: str, weights: bool = True) -> Path:
    """Return `name` if it is a folder, else the local copy of that repository on the hub."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(
            f"{name} is not a folder; give a model's folder, or its name on the Hugging Face hub."
        )
    refuse_mistyped_path(name, name)
    hub = require(
        "huggingface_hub", needed_for=f"{name} is not a folder, and downloading it", install=tokenizer.INSTALL
    )

    def download(*patterns: str) -> Path:
        try:
            return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
        except Exception as error:  # The hub and its HTTP client each raise their own kinds.
            problem = f"{name} is neither a folder nor a model that the Hugging Face hub serves"
            raise UserError(f"{problem} ({reason(error)}).") from None

    folder = download(CONFIG, GENERATION, *tokenizer.FILES, tokenizer.MORE_TEMPLATES)
    if any("auto_map" in read_json(path) for path in folder.glob("tokenizer_config.json")):
        download(*OWN_CODE_PATTERNS)
    if weights:
        _flags(folder)  # Refuse before the long download.
        download("model*.safetensors*")
        if not any(folder.glob(f"{weight_files.SAFETENSORS}*")):
            download("pytorch_model*.bin*")
    return folder


def _flags(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise UserError(
            f"{folder} has no {CONFIG}. Give a Hugging Face model's folder, or use --loader core."
        )
    config = text_model(read_json(folder / CONFIG))
    try:
        _check_quantisation(config)
        if not isinstance(config.get("vocab_size"), int):
            raise UserError("it has no vocab_size")
        flags = flags_of(config)
        config_of(flags)
    except UserError as error:
        raise UserError(f"Cannot convert {folder / CONFIG}: {str(error).rstrip('.')}.") from None
    return flags


def _check_quantisation(config: dict[str, Any]) -> None:
    quantisation = config.get("quantization_config")
    method = quantisation.get("quant_method") if isinstance(quantisation, dict) else quantisation
    family = FAMILIES.get(str(config.get("model_type")))
    is_mxfp4 = method == "mxfp4" and family and family.stacks_experts
    if quantisation and not (is_mxfp4 or weight_files.fp8_block(config)):
        raise UserError(
            "quantization_config is supported only for fp8 with a weight_block_size and for gpt-oss's mxfp4, "
            f"and this is {method!r}; convert a release of the model in bf16"
        )


def load(folder: Path) -> Model:
    flags = _flags(folder)
    files: dict[str, Any] = {
        name: read_json(folder / name) for name in (CONFIG, GENERATION) if (folder / name).is_file()
    }
    config = files[CONFIG] = text_model(files[CONFIG])
    family = FAMILIES[config["model_type"]]
    _note_other_readings(folder, config)
    stored = _without_other_parts(weight_files.stored_tensors(folder), family)
    entries = weight_files.in_usual_form(stored, family, weight_files.fp8_block(config))
    # The config promises multi-token prediction even where `transformers` has left its weights out.
    mtp_layers = sum(name.endswith(".eh_proj.weight") for name in entries) if family.keeps_mtp else 0
    ours = config_of(flags | {"mtp_num_layers": mtp_layers})
    (embedding,) = family.row(EMBEDDING, None, ours).theirs
    is_tied = not ours.untie_embeddings_and_output_weights
    if is_tied and _HEAD in entries:  # Either name may be the one that was saved.
        head = entries.pop(_HEAD)
        if not torch.equal(head.read(), entries.setdefault(embedding, head).read()):
            raise UserError(
                f"{_HEAD} in {folder} differs from {embedding}, though the config makes them one tensor."
            )

    def read(part: Part) -> Tensor:
        row = family.row(*part, ours)
        return row.join([weight_files.unquantised(name, entries[name].read()) for name in row.theirs], ours)

    rows = config["vocab_size"]
    model = Model(ours, rows, read, tokenizer.in_folder(folder) or tokenizer.Tokenizer(size=rows), files)
    files[SPECIAL_IDS] = tokenizer.special_ids(folder)
    if absent := [name for name in mtp_copies(ours, family) if name not in entries]:
        files[ABSENT_COPIES] = absent
    return _checked(model, family, entries, folder)


def _without_other_parts(stored: dict[str, Entry], family: Family) -> dict[str, Entry]:
    for start, part in family.left_out.items():
        if count := sum(name.startswith(start) for name in stored):
            log.info(
                f"The {count} tensors of {part} are left out; the logits of text are the same without them."
            )
    return {name: entry for name, entry in stored.items() if not name.startswith(tuple(family.left_out))}


def _note_other_readings(folder: Path, config: dict[str, Any]) -> None:
    if config["model_type"] == "deepseek_v2" and config.get("norm_topk_prob"):
        log.info("norm_topk_prob has no effect on DeepSeek-V2 in transformers, and so none here.")
    for ours in MODELLING_FILES:
        if (code := folder / ours.name).is_file() and code.read_bytes() != ours.read_bytes():
            log.warning(f"{code} is not this release's. It is not run, so edits to it do not come along.")


def _checked(model: Model, family: Family, entries: dict[str, Entry], folder: Path) -> Model:
    """Require the model's tensors. Prediction layers with tables of their own are left out."""
    copies = {name: part for name, part in mtp_copies(model.config, family).items() if name in entries}
    shapes = replace(model, read=lambda part: torch.empty(model.shapes[part], device="meta"))
    expected = {name: tensor.shape for name, tensor in tensors(shapes, family, copies)}
    found = {name: entry.shape for name, entry in entries.items()}
    require_same_tensors(folder, expected, found, may_lack_offsets=False)
    for name, part in copies.items():
        if not torch.equal(entries[name].read(), model.read(part)):
            log.info(
                f"{name} differs from the model's own table, which multi-token prediction shares here. "
                "Those layers are left out; the logits are the same without them."
            )
            return replace(model, config=replace(model.config, mtp_num_layers=None))
    return model


def mtp_copies(ours: GPTConfig, family: Family) -> dict[str, Part]:
    """Name the copies of the vocabulary's tables that published prediction layers have."""
    if family is own.FAMILY:
        return {}
    head = OUTPUT if ours.untie_embeddings_and_output_weights else EMBEDDING
    copies = {}
    for layer in range(ours.num_layers, ours.num_layers + (ours.mtp_num_layers or 0)):
        copies[f"{family.layers}.{layer}.embed_tokens.weight"] = Part(EMBEDDING)
        copies[f"{family.layers}.{layer}.shared_head.head.weight"] = Part(head)
    return copies


def tensors(model: Model, family: Family, copies: dict[str, Part]) -> Iterator[tuple[str, Tensor]]:
    """Give the model's tensors as the family's files hold them, but each expert by itself."""
    for part in model.shapes:
        row = family.row(*part, model.config)
        yield from zip(row.theirs, row.split(model.read(part), model.config), strict=True)
    for name, part in copies.items():
        yield name, model.read(part)
