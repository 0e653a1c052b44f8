"""A model's weights, read from a two-layer copy of it on the meta device, and the state that they need."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

import torch

from megatron.core._base.sharding import Sharding, placed_tensors
from megatron.core.distributed._buckets import _ALIGNMENT, _round_up
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training import _gpt, arguments

_PARTS = {
    "embedding.word_embeddings.": "words",
    "embedding.position_embeddings.": "positions",
    "decoder.layers.0.": "dense",
    "decoder.layers.1.": "moe",
    "decoder.final_layernorm.": "norm",
    "mtp.layers.0.mtp_model_layer.": None,
    "mtp.layers.0.final_layernorm.": None,
    "mtp.layers.0.": "mtp",
    "output_layer.": "output",
}
"""By how a weight's key begins. None is a repeat of another part."""
_AXES = "tensor_model", "pipeline_model", "context", "expert_model", "expert_tensor"

Inventory = Mapping[str, Sequence[Sharding]]
"""The weights of each kind of part, in the model's order."""


def read_inventory(args: Namespace, vocab_size: int) -> Inventory:
    """The same for every layout: a `Sharding` names the axes that split it even if they have one rank."""
    small = Namespace(**vars(args) | {f"{axis}_parallel_size": 1 for axis in _AXES})
    vars(small).update(
        num_layers=2,
        moe_layer_freq=[0, 1],
        mtp_num_layers=1,
        untie_embeddings_and_output_weights=True,
        sequence_parallel=False,
        account_for_embedding_in_pipeline_split=False,
        account_for_loss_in_pipeline_split=False,
        virtual_pipeline_model_parallel_size=None,
        pipeline_model_parallel_layout=None,
        num_layers_in_first_pipeline_stage=None,
        num_layers_in_last_pipeline_stage=None,
        padded_vocab_size=None,
        fp8=None,
        norm_kernel="auto",
    )
    config = arguments.core_transformer_config_from_args(small)
    running, ProcessGroupCollection.default = ProcessGroupCollection.default, None
    try:
        with torch.device("meta"):
            model = _gpt.build_model(small, vocab_size, config)
    finally:
        ProcessGroupCollection.default = running
    parts: dict[str, list[Sharding]] = {part: [] for part in _PARTS.values() if part}
    for placed in placed_tensors(model):
        part = next(part for start, part in _PARTS.items() if placed.key.startswith(start))
        if part and placed.tensor.requires_grad:
            parts[part].append(placed.sharding)
    return parts


def count(weights: Sequence[Sharding], experts_only: bool = False) -> int:
    return sum(prod(weight.shape) for weight in weights if weight.is_expert or not experts_only)


class Weight(NamedTuple):
    """What the first rank of a pipeline stage holds of one tensor."""

    size: int
    unpadded: int
    is_expert: bool
    partial_over: frozenset[str]
    """The groups, beside the data-parallel one, that sum its gradient."""


class Bucket(NamedTuple):
    size: int
    """With the gaps that align its members."""
    owned: int
    """The elements that the first rank of its group updates."""
    is_expert: bool


def fill_buckets(weights: Sequence[Weight], target: int, owners: tuple[int, int]) -> Iterator[Bucket]:
    """As `DistributedDataParallel` fills them. `owners` share each dense and each expert bucket."""
    filling: dict[tuple[bool, bool], tuple[list[Weight], int]] = {}
    for weight in reversed(weights):
        kind = weight.is_expert, "embd" in weight.partial_over
        members, size = filling.pop(kind, ([], 0))
        members.append(weight)
        if kind[1] or size + weight.size >= target:
            yield _bucket(members, owners[weight.is_expert])
        else:
            filling[kind] = members, size + weight.size
    yield from (_bucket(members, owners[is_expert]) for (is_expert, _), (members, _) in filling.items())


def _bucket(members: Sequence[Weight], owners: int) -> Bucket:
    size = _round_up(sum(_round_up(member.size, _ALIGNMENT) for member in members), owners * _ALIGNMENT)
    left, owned = size // owners, 0
    for member in members:
        owned += min(member.unpadded, max(left, 0))
        left -= _round_up(member.size, _ALIGNMENT)
    return Bucket(size, owned, members[0].is_expert)
