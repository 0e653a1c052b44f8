"""This library's own checkpoints, read and written a part at a time."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

from megatron._convert import tokenizer, torch_files
from megatron._convert.model import (
    EMBEDDING,
    Model,
    Part,
    in_shards,
    require_same_tensors,
)
from megatron.core import dist_checkpointing
from megatron.core._base.errors import RunError, UserError
from megatron.core.dist_checkpointing._format import PLAIN_TENSOR_PREFIX
from megatron.core.dist_checkpointing._ranks import reason
from megatron.core.dist_checkpointing._tensors import IndexWriter, write_file
from megatron.core.models._families.flags import config_of, naming_code
from megatron.training._checkpoint import saved_flags, store
from megatron.training._checkpoint.own_parts import OwnParts

BEFORE_TRAINING = {
    "iteration": 0,
    "consumed_train_samples": 0,
    "consumed_valid_samples": 0,
    "num_floating_point_operations_so_far": 0,
}
"""The position that a checkpoint records if no run wrote it."""
_LONGEST_DEFAULT_SAMPLE = 4096


class Block(NamedTuple):
    """The place of a piece in a checkpoint's tensor."""

    key: str
    whole_shape: tuple[int, ...]
    start: tuple[int, ...]
    """In the first dimensions. In the others it is 0."""


def weight_shapes(tensors: torch_files.Store) -> dict[str, tuple[int, ...]]:
    others = ("optimizer.", PLAIN_TENSOR_PREFIX)
    return {key: shape for key, shape in tensors.shapes.items() if not key.startswith(others)}


def load(folder: Path) -> Model:
    state = dist_checkpointing.load_common_state_dict(folder)
    saved, tensors = saved_flags.of_model(state, folder), torch_files.Store(folder)
    _refuse_own_code(state, saved, folder)
    paths = saved_flags.tokenizer_paths(state, folder)
    model = Model(
        config_of(saved),
        tensors.shapes.get(EMBEDDING, [1])[0],
        lambda part: tensors.read(part.key, () if part.expert is None else (part.expert,)),
        tokenizer.from_paths(saved["tokenizer_type"], paths, state["vocab_size"]),
        state.get("hugging_face", {}),
        saved["seq_length"],
    )
    found = weight_shapes(tensors)
    require_same_tensors(folder, {part.key: _whole_shape(part, model) for part in model.shapes}, found)
    return model.with_absent_offsets(found)


def _refuse_own_code(state: Mapping[str, Any], saved: Mapping[str, Any], folder: Path) -> None:
    recorded = OwnParts.in_checkpoint(state) or OwnParts()
    if own := [*recorded.code, *recorded.hooks, *naming_code(saved)]:
        raise UserError(
            f"The model in {folder} was trained with code of your own ({', '.join(own)}), so a converted one "
            "would compute something else. Use it as it is; or, if only its router is your own, first "
            "--finetune it with the usual one."
        )


def save(model: Model, root: Path, shard_bytes: int) -> Path:
    """Write the model as iteration 0 with no optimizer, from which any run starts afresh."""
    vocabulary: dict[str, Any] = {"tokenizer_type": model.tokenizer.kind, "vocab_size": None}
    if model.tokenizer.kind == "NullTokenizer":
        vocabulary["vocab_size"] = model.tokenizer.size or model.vocab_size
    seq_length = model.seq_length or min(model.config.max_position_embeddings, _LONGEST_DEFAULT_SAMPLE)
    state = {
        **BEFORE_TRAINING,
        "args": {**saved_flags.DEFAULTS, **model.config.flags(), **vocabulary, "seq_length": seq_length},
        "vocab_size": model.tokenizer.size,
        "tokenizer": tokenizer.saved_paths(model.tokenizer.kind),
        "hugging_face": model.hugging_face,
    }
    causes = []

    def add_weights(folder: Path) -> None:
        try:
            model.tokenizer.save(folder)
            _write(model, folder, shard_bytes)
        except UserError as error:
            causes.append(error)
            raise

    try:
        return store.write(root, 0, state, add_weights)
    except (UserError, RunError) as error:  # The store's own wording is for a run with earlier checkpoints.
        raise causes[0] if causes else OSError(reason(error.__cause__ or error)) from None


def _whole_shape(part: Part, model: Model) -> tuple[int, ...]:
    if part.expert is None:
        return model.shapes[part]
    return model.config.num_moe_experts or 0, *model.shapes[part]


def _write(model: Model, folder: Path, shard_bytes: int) -> None:
    def blocks() -> Iterator[tuple[Block, Tensor]]:
        for part in model.shapes:
            shape = _whole_shape(part, model)
            block = Block(part.key, shape, (part.expert or 0,))
            yield block, model.read(part) if part.expert is None else model.read(part)[None]

    write_blocks(blocks(), folder, shard_bytes)


def write_blocks(blocks: Iterable[tuple[Block, Tensor]], folder: Path, shard_bytes: int) -> None:
    """Write the tensors in shards, each as if by a rank of its own, and then their index."""
    results = []
    entries: dict[str, dcp.TensorStorageMetadata] = {}
    for number, shard in enumerate(in_shards(blocks, shard_bytes)):
        tensors = {}
        for block in shard:
            shape, properties = torch.Size(block.whole_shape), TensorProperties(shard[block].dtype)
            offset = torch.Size([*block.start, *[0] * len(shape)][: len(shape)])
            tensors[MetadataIndex(block.key, offset)] = shard[block]
            entry = entries.setdefault(block.key, dcp.TensorStorageMetadata(properties, shape, []))
            entry.chunks.append(dcp.ChunkStorageMetadata(offset, shard[block].shape))
        results.append(write_file(folder, number, tensors))
        tensors.clear()  # Before the next shard is read.
    IndexWriter(folder).finish(dcp.Metadata(dict(entries)), results)
