"""Writes a folder for `transformers`, without that package."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron._convert import hugging_face, weight_files
from megatron._convert.hugging_face import ABSENT_COPIES, CONFIG, GENERATION, MODELLING_FILE, SPECIAL_IDS
from megatron._convert.model import Model, Part, is_optional
from megatron.core.models._families import choice, fields, own
from megatron.core.models._families.choice import Export
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer._features import as_list, uses_sinkhorn
from megatron.training._messages import log

_NOT_CARRIED = ("quantization_config", "auto_map", "_name_or_path")


def save(model: Model, folder: Path, shard_bytes: int) -> Export:
    export = _choose(model)
    _explain(export, model)
    model = _with_zeros(model, export.ours)
    ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None} | model.tokenizer.export(folder)
    absent = model.hugging_face.get(ABSENT_COPIES, ())
    copies = hugging_face.mtp_copies(model.config, export.family)
    copies = {name: part for name, part in copies.items() if name not in absent}
    tensors = hugging_face.tensors(model, export.family, copies)
    tensors = weight_files.restacked(tensors, model.config.num_moe_experts or 0)
    dtype = weight_files.write_weights(tensors, folder, shard_bytes)
    config = _config(export, model, ids) | {"dtype": dtype, "torch_dtype": dtype}
    if export.kind == own.KIND:
        for code in hugging_face.MODELLING_FILES:
            shutil.copyfile(code, folder / code.name)
        config["auto_map"] = own.AUTO_MAP
    sources_end = model.hugging_face.get(SPECIAL_IDS, ids)["eos_token_id"]
    new_end = ids["eos_token_id"] if model.tokenizer.files and ids["eos_token_id"] != sources_end else None
    if generation := model.hugging_face.get(GENERATION):
        weight_files.write_json(folder / GENERATION, _ending_also_with(new_end, generation))
    weight_files.write_json(folder / CONFIG, _ending_also_with(new_end, config))
    return export


def how_to_load(export: Export, folder: str) -> str:
    family = export.family
    loader = "AutoModelForCausalLM"
    arguments = json.dumps(folder, ensure_ascii=False)
    if export.kind == own.KIND:
        arguments += ", trust_remote_code=True"
    elif family.runs_as:  # Under its own type, transformers would not find the experts' weights.
        loader = family.architecture
        arguments += f', model_type="{family.runs_as}"'
    return f"It is a {family.architecture}: {loader}.from_pretrained({arguments})"


def _choose(model: Model) -> Export:
    """Choose the family to export as.

    Sinkhorn without offsets, as in Megatron's checkpoints, is a top-k that a published family may have.
    """

    def export_of(ours: GPTConfig) -> Export:
        return choice.choose(ours, model.hugging_face.get(CONFIG), model.tokenizer.class_name)

    ours, offsets = model.config, (part for part in model.shapes if is_optional(part.key))
    if ours.num_moe_experts and uses_sinkhorn(ours) and not any(model.read(part).any() for part in offsets):
        plain = replace(
            ours,
            moe_router_load_balancing_type="none",
            moe_router_pre_softmax=True,
            moe_router_score_function="sigmoid" if ours.moe_router_topk == 1 else "softmax",
        )
        if (export := export_of(plain)).kind != own.KIND:
            return export
    return export_of(ours)


def _explain(export: Export, model: Model) -> None:
    if export.kind == own.KIND:
        opening = f"No published family computes this model, so it gets {MODELLING_FILE.name}. The nearest:"
        log.info("\n  - ".join([opening, *export.obstacles]))
    if model.config.mtp_num_layers and not export.ours.mtp_num_layers:
        log.info(f"The {export.kind} family has no place for multi-token prediction; it is left out.")


def _config(export: Export, model: Model, ids: dict[str, Any]) -> dict[str, Any]:
    """Complete the export's config with the vocabulary, and with what tuning may change in an original."""
    ours, original = model.config, model.hugging_face.get(CONFIG)
    config = {name: value for name, value in export.config.items() if name not in _NOT_CARRIED}
    if export.config is not original:
        config |= ids | {name: value for name, value in (original or {}).items() if name in ids}
    elif "n_positions" not in config and config["max_position_embeddings"] < ours.max_position_embeddings:
        config = fields.with_longer_context(config, ours.max_position_embeddings)
    if ours.mtp_num_layers:
        config["num_nextn_predict_layers"] = ours.mtp_num_layers
    if "mtp_num_hidden_layers" in config:  # Qwen's name for layers that an import leaves out.
        config["mtp_num_hidden_layers"] = 0
    return config | {"vocab_size": model.vocab_size, "architectures": [export.family.architecture]}


def _ending_also_with(token: int | None, config: dict[str, Any]) -> dict[str, Any]:
    """Add the end token of a tokenizer that fine-tuning has changed."""
    ends = [end for end in as_list(config.get("eos_token_id")) if end is not None]
    return config if token is None or token in ends else config | {"eos_token_id": [token, *ends]}


def _with_zeros(model: Model, config: GPTConfig) -> Model:
    """Give the model another config, whose further biases are zero."""

    def read(part: Part) -> Tensor:
        if part in model.shapes:
            return model.read(part)
        weight = Part(part.key.removesuffix("bias") + "weight")
        dtype = model.read(weight).dtype if weight in model.shapes else torch.float32
        return torch.zeros(result.shapes[part], dtype=dtype)

    result = replace(model, config=config, read=read)
    return result
