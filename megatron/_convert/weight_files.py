"""The files of weights in a Hugging Face folder, in the forms in which models are published."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron._convert import torch_files
from megatron._convert.model import Entry, in_shards
from megatron.core._base.errors import UserError
from megatron.core._base.wording import dtype_name
from megatron.core.dist_checkpointing._format import read_json
from megatron.core.dist_checkpointing._ranks import reason
from megatron.core.models._families.family import Family

SAFETENSORS, _PICKLES = "model.safetensors", "pytorch_model.bin"
_DERIVED = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)")
"""Buffers that older versions saved."""
_FP4 = [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
"""What each code of four bits stands for."""


def stored_tensors(folder: Path) -> dict[str, Entry]:
    for name in SAFETENSORS, _PICKLES:
        if (folder / name).exists():
            paths = [folder / name]
        elif (index := folder / f"{name}.index.json").exists():
            places = read_json(index).get("weight_map")
            if not isinstance(places, dict) or any(Path(str(file)).name != file for file in places.values()):
                raise UserError(f"The weight_map of {index} is not a list of this folder's files.")
            paths = [folder / file for file in sorted(set(places.values()))]
        else:
            continue
        listing = _list_safetensors if name == SAFETENSORS else _list_pickle
        return {key: entry for path in paths for key, entry in listing(path).items()}
    raise UserError(f"{folder} holds no weights: neither {SAFETENSORS}, {_PICKLES} nor an index of them.")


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


def in_usual_form(entries: dict[str, Entry], family: Family, block: list[int] | None) -> dict[str, Entry]:
    """Give the tensors as published models have them: whole names, one for each expert, unquantised."""
    base = family.layers.partition(".")[0] + "."
    router = family.rows.get(".mlp.router")
    moe_block = router and router.theirs[0].rpartition(".")[0]
    usual: dict[str, Entry] = {}
    for name, entry in entries.items():
        if _DERIVED.fullmatch(name) or (block and name.endswith("_scale_inv")):
            continue
        if block and (scales := entries.get(f"{name}_scale_inv")):
            entry = _dequantised(name, entry, scales, block)
        name = name.removeprefix("model.language_model.")
        name = name if name.startswith((base, "lm_head.")) else base + name
        fused = re.fullmatch(r"(.+)\.mlp\.experts\.(gate_up|down)_proj", name)
        if family.stacks_experts:
            usual[name] = entry
        elif fused and len(entry.shape) == 3 and router:
            row = family.rows[".mlp.experts.linear_fc2" if fused[2] == "down" else ".mlp.experts.linear_fc1"]
            usual.update(_unfused(entry, [f"{fused[1]}{theirs}.weight" for theirs in row.theirs]))
        elif ".mlp." in name and moe_block:
            usual[name.replace(".mlp.", f"{moe_block}.")] = entry
        else:
            usual[name] = entry
    return dict(_unstacked(usual)) if family.stacks_experts else usual


def _unstacked(entries: dict[str, Entry]) -> Iterator[tuple[str, Entry]]:
    """Give each expert of a stack an entry, named `stack[expert]`."""

    def read(entry: Entry, expert: int) -> Tensor:
        return entry.read()[expert]

    for name, entry in entries.items():
        stem, _, ending = name.rpartition("_")
        if ending in ("blocks", "scales") and {f"{stem}_blocks", f"{stem}_scales"} <= entries.keys():
            if ending == "blocks":
                yield from _from_mxfp4(stem, entry, entries[f"{stem}_scales"])
        elif ".experts." in name and entry.shape:
            for expert in range(entry.shape[0]):
                yield f"{name}[{expert}]", Entry(entry.shape[1:], partial(read, entry, expert))
        else:
            yield name, entry


def _from_mxfp4(name: str, blocks: Entry, scales: Entry) -> Iterator[tuple[str, Entry]]:
    """Give each expert of an MXFP4 stack an entry in bf16.

    `blocks` is [experts, out, in / 32, 16] bytes, the low half first, and `scales` has their exponents.
    """
    if len(scales.shape) != 3 or blocks.shape != (*scales.shape, 16):
        raise UserError(
            f"{name}_blocks has shape {blocks.shape} and {name}_scales {scales.shape}; "
            "MXFP4 has one scale for each 16 bytes."
        )

    def read(expert: int) -> Tensor:
        pairs, exponents = blocks.read()[expert], scales.read()[expert]
        if {pairs.dtype, exponents.dtype} != {torch.uint8}:
            raise UserError(f"{name}_blocks and {name}_scales must be uint8, as MXFP4 is published.")
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).int()
        values = torch.tensor(_FP4, dtype=torch.float32)[codes].ldexp_(exponents.int()[..., None] - 127)
        return values.bfloat16().flatten(1).t()

    experts, outputs, groups = scales.shape
    for expert in range(experts):
        yield f"{name}[{expert}]", Entry((32 * groups, outputs), partial(read, expert))


def restacked(tensors: Iterator[tuple[str, Tensor]], experts: int) -> Iterator[tuple[str, Tensor]]:
    """Join each run of tensors that are named `stack[expert]`, one expert at a time."""
    for name, tensor in tensors:
        if name.endswith("[0]"):
            stack = tensor.new_empty(experts, *tensor.shape)
            stack[0] = tensor
            for expert, (_, other) in enumerate(itertools.islice(tensors, experts - 1), 1):
                stack[expert] = other
            yield name.removesuffix("[0]"), stack
            del stack  # Before the next is made.
        else:
            yield name, tensor
        del tensor


def _unfused(entry: Entry, names: list[str]) -> Iterator[tuple[str, Entry]]:
    """Give each matrix of each expert an entry.

    `entry` is [experts, rows, columns], with each expert's matrices `names` one below the other.
    """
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
    """Give an fp8 weight in bf16.

    DeepSeek-V3, Kimi K2 and MiniMax-M2 are published in fp8, with a scale for each block.
    """
    blocks = tuple(-(-length // step) for length, step in zip(weight.shape, block, strict=False))
    if scales.shape != blocks:
        raise UserError(f"{name}_scale_inv has shape {scales.shape}, not {blocks}; check weight_block_size.")

    def read() -> Tensor:
        rows, columns = (torch.arange(n) // step for n, step in zip(weight.shape, block, strict=True))
        return (weight.read().float() * scales.read().float()[rows][:, columns]).bfloat16()

    return Entry(weight.shape, read)


def unquantised(name: str, tensor: Tensor) -> Tensor:
    if tensor.itemsize == 1:
        raise UserError(
            f"{name} is {tensor.dtype} and has no scales. Convert a model of 16 or 32 bits instead."
        )
    return tensor


def write_weights(tensors: Iterator[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> str:
    """Write the safetensors files, and return the name of the dtype that most of the bytes have."""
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
        path = (folder / str(number)).rename(folder / (file if len(files) > 1 else SAFETENSORS))
        path.chmod(folder.stat().st_mode & 0o666)  # The library's temporary file is for its owner alone.
    if len(files) > 1:
        places = {name: file for file, names in zip(files, contents, strict=True) for name in names}
        index = {"metadata": {"total_size": sizes.total()}, "weight_map": places}
        write_json(folder / f"{SAFETENSORS}.index.json", index)
    commonest, _ = sizes.most_common(1)[0]
    return dtype_name(commonest)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", "utf-8")
