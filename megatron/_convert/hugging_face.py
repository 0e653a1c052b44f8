"""A folder that `transformers` saves and loads, read and written without it."""

import copy
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron._convert import families, fields, tokenizer, torch_files
from megatron._convert.families import FAMILIES, Family
from megatron._convert.model import (
    EMBEDDING,
    OUTPUT,
    Entry,
    Model,
    Part,
    config_of,
    in_shards,
    require_same_tensors,
)
from megatron.core._base.errors import UserError, require
from megatron.core.dist_checkpointing._format import read_json
from megatron.core.dist_checkpointing._ranks import reason
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.tokenizers._folders import OWN_CODE_PATTERNS, refuse_mistyped_path
from megatron.core.transformer._features import as_list, uses_sinkhorn
from megatron.core.transformer.moe import _sinkhorn_offsets
from megatron.training._messages import log

CONFIG, _GENERATION = "config.json", "generation_config.json"
INSTALL = tokenizer.INSTALL
_SPECIAL_IDS = "the tokenizer's special ids"
_SAFETENSORS, _PICKLES = "model.safetensors", "pytorch_model.bin"
_DERIVED = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)")
"""Buffers that older versions saved."""
_NOT_CARRIED = ("quantization_config", "auto_map", "_name_or_path")


def folder_of(name: str, weights: bool = True) -> Path:
    """`name` if it is a folder, else the local copy of that repository on the hub."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(
            f"{name} is not a folder; give a model's folder, or its name on the Hugging Face hub."
        )
    refuse_mistyped_path(name, name)
    hub = require(
        "huggingface_hub", needed_for=f"{name} is not a folder, and downloading it", install=INSTALL
    )

    def download(*patterns: str) -> Path:
        try:
            return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
        except Exception as error:  # The hub and its HTTP client each raise their own kinds.
            problem = f"{name} is neither a folder nor a model that the Hugging Face hub serves"
            raise UserError(f"{problem} ({reason(error)}).") from None

    folder = download(CONFIG, _GENERATION, *tokenizer.FILES, tokenizer.MORE_TEMPLATES)
    if any("auto_map" in read_json(path) for path in folder.glob("tokenizer_config.json")):
        download(*OWN_CODE_PATTERNS)
    if weights:
        _flags(folder)  # Refuse before the long download.
        download("model*.safetensors*")
        if not any(folder.glob(f"{_SAFETENSORS}*")):
            download("pytorch_model*.bin*")
    return folder


def _flags(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise UserError(
            f"{folder} has no {CONFIG}. Give a Hugging Face model's folder, or use --loader core."
        )
    config = read_json(folder / CONFIG)
    try:
        if config.get("quantization_config") and not fp8_block(config):
            raise UserError("quantization_config is supported only for fp8 with a weight_block_size")
        if not isinstance(config.get("vocab_size"), int):
            raise UserError("it has no vocab_size")
        config_of(flags := families.flags_of(config))
    except UserError as error:
        raise UserError(f"Cannot convert {folder / CONFIG}: {str(error).rstrip('.')}.") from None
    return flags


def load(folder: Path) -> Model:
    flags = _flags(folder)
    files = {name: read_json(folder / name) for name in (CONFIG, _GENERATION) if (folder / name).is_file()}
    config, family = files[CONFIG], FAMILIES[files[CONFIG]["model_type"]]
    fields.note_differences(family.defaults | config)
    entries = _in_usual_form(stored_tensors(folder), family, fp8_block(config))
    # The config promises multi-token prediction even where `transformers` has left its weights out.
    ours = config_of(flags | {"mtp_num_layers": sum(name.endswith(".eh_proj.weight") for name in entries)})
    embedding = family.row(Part(EMBEDDING), ours).theirs[0]
    if not ours.untie_embeddings_and_output_weights and "lm_head.weight" in entries:
        entries.setdefault(embedding, entries["lm_head.weight"])  # Either name may be the one that was saved.

    def read(part: Part) -> Tensor:
        row = family.row(part, ours)
        return row.join([_unquantised(name, entries[name].read()) for name in row.theirs], ours)

    rows = config["vocab_size"]
    model = Model(ours, rows, read, tokenizer.in_folder(folder) or tokenizer.Tokenizer(size=rows), files)
    model.hugging_face[_SPECIAL_IDS] = tokenizer.special_ids(folder)
    copies = {name: part for name, part in _copies(model, family).items() if name in entries}
    shapes = replace(model, read=lambda part: torch.empty(model.shapes[part], device="meta"))
    expected = {name: tensor.shape for name, tensor in _tensors(shapes, family, copies)}
    require_same_tensors(folder, expected, {name: entry.shape for name, entry in entries.items()})
    for name, part in copies.items():
        if not torch.equal(entries[name].read(), read(part)):
            shared = family.row(part, ours).theirs[0]
            raise UserError(
                f"{name} in {folder} differs from {shared}, though the config makes them one tensor."
            )
    return model


def stored_tensors(folder: Path) -> dict[str, Entry]:
    for name in _SAFETENSORS, _PICKLES:
        if (folder / name).exists():
            paths = [folder / name]
        elif (index := folder / f"{name}.index.json").exists():
            places = read_json(index).get("weight_map")
            if not isinstance(places, dict) or any(Path(str(file)).name != file for file in places.values()):
                raise UserError(f"The weight_map of {index} is not a list of this folder's files.")
            paths = [folder / file for file in sorted(set(places.values()))]
        else:
            continue
        listing = _list_safetensors if name == _SAFETENSORS else _list_pickle
        return {key: entry for path in paths for key, entry in listing(path).items()}
    raise UserError(f"{folder} holds no weights: neither {_SAFETENSORS}, {_PICKLES} nor an index of them.")


def _list_safetensors(path: Path) -> dict[str, Entry]:
    def read(name: str) -> Tensor:
        with safe_open(path, "pt") as file:  # While a file is open, all that was read of it stays in memory.
            return file.get_tensor(name)

    try:
        with safe_open(path, "pt") as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is unreadable ({reason(error)}). Download or copy it again.") from None
    return {name: Entry(shape, partial(read, name)) for name, shape in shapes.items()}


def _list_pickle(path: Path) -> dict[str, Entry]:
    state = torch_files.load(path)
    if not isinstance(state, dict) or not all(isinstance(x, torch_files.Stored) for x in state.values()):
        raise UserError(f"{path} is not a dict of tensors.")
    return {name: Entry(tuple(stored.layout.shape), stored.read) for name, stored in state.items()}


def _in_usual_form(entries: dict[str, Entry], family: Family, block: list[int] | None) -> dict[str, Entry]:
    """As published models have them: whole names, a tensor for each expert, and no quantisation."""
    base = family.layers.partition(".")[0] + "."
    usual: dict[str, Entry] = {}
    for name, entry in entries.items():
        if _DERIVED.fullmatch(name) or (block and name.endswith("_scale_inv")):
            continue
        if block and (scales := entries.get(f"{name}_scale_inv")):
            entry = _dequantised(name, entry, scales, block)
        name = name if name.startswith((base, "lm_head.")) else base + name
        fused = re.fullmatch(r"(.+)\.mlp\.experts\.(gate_up|down)_proj", name)
        if fused and len(entry.shape) == 3 and ".mlp.router" in family.rows:
            row = family.rows[".mlp.experts.linear_fc2" if fused[2] == "down" else ".mlp.experts.linear_fc1"]
            usual.update(_unfused(entry, [f"{fused[1]}{theirs}.weight" for theirs in row.theirs]))
        elif name.endswith(".mlp.gate.weight") and ".mlp.router" in family.rows:
            usual[name.replace(".mlp.gate", family.rows[".mlp.router"].theirs[0])] = entry
        else:
            usual[name] = entry
    return usual


def _unfused(entry: Entry, names: list[str]) -> Iterator[tuple[str, Entry]]:
    """`entry` is [experts, rows, columns], with each expert's matrices `names` one below the other."""
    experts, height = entry.shape[0], entry.shape[1] // len(names)

    def read(expert: int, place: int) -> Tensor:
        return entry.read()[expert, place * height : (place + 1) * height]

    for expert in range(experts):
        for place, name in enumerate(names):
            yield name.format(expert), Entry((height, entry.shape[2]), partial(read, expert, place))


def fp8_block(config: dict[str, Any]) -> list[int] | None:
    match config.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(), int()] as block} if min(block) > 0:
            return block
    return None


def _dequantised(name: str, weight: Entry, scales: Entry, block: list[int]) -> Entry:
    """DeepSeek-V3 is published in fp8, with a scale for each block."""
    blocks = tuple(-(-length // step) for length, step in zip(weight.shape, block, strict=False))
    if scales.shape != blocks:
        raise UserError(
            f"{name}_scale_inv has shape {scales.shape}, not {blocks}; check weight_block_size in {CONFIG}."
        )

    def read() -> Tensor:
        rows, columns = (torch.arange(n) // step for n, step in zip(weight.shape, block, strict=True))
        return (weight.read().float() * scales.read().float()[rows][:, columns]).bfloat16()

    return Entry(weight.shape, read)


def _unquantised(name: str, tensor: Tensor) -> Tensor:
    if tensor.itemsize == 1:
        raise UserError(
            f"{name} is {tensor.dtype} and has no scales. Convert a model of 16 or 32 bits instead."
        )
    return tensor


def _copies(model: Model, family: Family) -> dict[str, Part]:
    """Further names of the vocabulary's tables. The tied output layer comes first."""
    ours, is_tied = model.config, not model.config.untie_embeddings_and_output_weights
    copies = {"lm_head.weight": Part(EMBEDDING)} if is_tied else {}
    for layer in range(ours.num_layers, ours.num_layers + (ours.mtp_num_layers or 0)):
        copies[f"{family.layers}.{layer}.embed_tokens.weight"] = Part(EMBEDDING)
        copies[f"{family.layers}.{layer}.shared_head.head.weight"] = Part(EMBEDDING if is_tied else OUTPUT)
    return copies


def _tensors(model: Model, family: Family, copies: dict[str, Part]) -> Iterator[tuple[str, Tensor]]:
    for part in model.shapes:
        row = family.row(part, model.config)
        yield from zip(row.theirs, row.split(model.read(part), model.config), strict=True)
    for name, part in copies.items():
        yield name, model.read(part)


def save(model: Model, folder: Path, shard_bytes: int) -> str:
    """Returns the name of the architecture."""
    _refuse_sinkhorn_offsets(model)
    original = model.hugging_face.get(CONFIG)
    config = families.fitting_config(model.config, original)
    if config["model_type"] == "qwen2" and config is not original and _would_lose_its_tokenizer(model):
        model = _with_zeros(model, replace(model.config, add_bias_linear=True, add_qkv_bias=False))
        config = families.fitting_config(model.config, None)
    family, model = FAMILIES[config["model_type"]], _as_exported(model, config["model_type"])
    fields.note_differences(family.defaults | config)
    ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None} | model.tokenizer.export(folder)
    copies = {name: part for name, part in _copies(model, family).items() if name != "lm_head.weight"}
    dtype = _write_weights(_tensors(model, family, copies), folder, shard_bytes)
    if config is not original:
        config |= ids | {name: value for name, value in (original or {}).items() if name in ids}
    elif (
        config.get("max_position_embeddings", 0) < model.config.max_position_embeddings
        and "n_positions" not in config
    ):
        config = fields.with_longer_context(config, model.config.max_position_embeddings)
    if config["model_type"] == "deepseek_v3" and (config is not original or model.config.mtp_num_layers):
        config["num_nextn_predict_layers"] = model.config.mtp_num_layers or 0
    config = {name: value for name, value in config.items() if name not in _NOT_CARRIED}
    config |= {"vocab_size": model.vocab_size, "dtype": dtype, "torch_dtype": dtype}
    config["architectures"] = [family.architecture]
    sources_end = model.hugging_face.get(_SPECIAL_IDS, ids)["eos_token_id"]
    new_end = ids["eos_token_id"] if model.tokenizer.files and ids["eos_token_id"] != sources_end else None
    if generation := model.hugging_face.get(_GENERATION):
        _write_json(folder / _GENERATION, _ending_also_with(new_end, generation))
    _write_json(folder / CONFIG, _ending_also_with(new_end, config))
    return family.architecture


def _ending_also_with(token: int | None, config: dict[str, Any]) -> dict[str, Any]:
    """Add the end token of a tokenizer that fine-tuning has changed."""
    ends = [end for end in as_list(config.get("eos_token_id")) if end is not None]
    return config if token is None or token in ends else config | {"eos_token_id": [token, *ends]}


def _refuse_sinkhorn_offsets(model: Model) -> None:
    if any(model.read(part).any() for part in model.shapes if part.key.endswith(_sinkhorn_offsets.NAME)):
        raise UserError(
            "The model chooses its experts with Sinkhorn's offsets, and no Hugging Face family has them. "
            "Use it as it is, or first --finetune it with another --moe-router-load-balancing-type."
        )


def _would_lose_its_tokenizer(model: Model) -> bool:
    """For a Qwen2, `transformers` splits text as Qwen does. A Llama with zero biases is the same model."""
    is_qwens = model.tokenizer.class_name == "Qwen2Tokenizer"
    return bool(model.tokenizer.files) and not is_qwens and model.config.window_size is None


def _as_exported(model: Model, kind: str) -> Model:
    ours = copy.copy(model.config)
    if uses_sinkhorn(ours):  # Its offsets are zero.
        ours.moe_router_load_balancing_type = "none"
        ours.moe_router_pre_softmax = True
    if kind == "deepseek_v3":
        ours.moe_router_enable_expert_bias = True
    elif ours.mtp_num_layers:
        log.info(f"The {kind} family has no place for multi-token prediction; those layers are left out.")
        ours.mtp_num_layers = None
    return _with_zeros(model, ours)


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


def _write_weights(tensors: Iterator[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> str:
    """Returns the name of the dtype that most of the bytes have."""
    contents: list[list[str]] = []
    sizes = Counter[torch.dtype]()
    for number, shard in enumerate(in_shards(tensors, shard_bytes)):
        try:
            save_file(shard, folder / str(number), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        contents.append(list(shard))
        for name in shard:  # A variable that held a tensor would keep it alive beside the next shard.
            sizes[shard[name].dtype] += shard[name].nbytes
    files = [f"model-{n:05d}-of-{len(contents):05d}.safetensors" for n in range(1, len(contents) + 1)]
    for number, file in enumerate(files):
        path = (folder / str(number)).rename(folder / (file if len(files) > 1 else _SAFETENSORS))
        path.chmod(folder.stat().st_mode & 0o666)  # The library's temporary file is for its owner alone.
    if len(files) > 1:
        places = {name: file for file, names in zip(files, contents, strict=True) for name in names}
        index = {"metadata": {"total_size": sizes.total()}, "weight_map": places}
        _write_json(folder / f"{_SAFETENSORS}.index.json", index)
    return str(sizes.most_common(1)[0][0]).removeprefix("torch.")


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", "utf-8")
