"""What passes from a loader to a saver: a model's flags, and its weights to be read one at a time."""

import math
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from megatron._convert.tokenizer import Tokenizer
from megatron.core._base.errors import UserError
from megatron.core._base.options import options
from megatron.core._base.sharding import placed_tensors
from megatron.core.models.gpt import GPTModel
from megatron.training import _gpt, arguments
from megatron.training._checkpoint import saved_flags
from megatron.training._flags import validation

T = TypeVar("T")
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
MODEL_FLAGS = (
    *saved_flags.SHAPE,
    *saved_flags.BEHAVIOUR,
    *saved_flags._COMPANIONS,
    *saved_flags._UNLESS_GIVEN,
    *("use_rotary_position_embeddings", "hidden_dropout", "attention_dropout", "moe_expert_capacity_factor"),
)
"""The flags of a run that its converted weights keep."""
_LONGEST_DEFAULT_SAMPLE = 4096
_NUMBERS: dict[Any, Any] = {int: int, float: int | float, int | None: int, float | None: int | float}
_LISTED = 8


class Part(NamedTuple):
    """The unit of streaming: one tensor of a checkpoint, or one expert of a stack of them."""

    key: str
    expert: int | None = None

    def __str__(self) -> str:
        return self.key if self.expert is None else f"{self.key} (expert {self.expert})"


class Entry(NamedTuple):
    """A tensor that is still on disk."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]


@dataclass
class Model:
    args: Namespace
    """From `settings`."""
    vocab_size: int
    """Rows of the embedding, which may be more than the tokenizer has tokens."""
    read: Callable[[Part], Tensor]
    tokenizer: Tokenizer
    hugging_face: dict[str, Any] = field(default_factory=dict)
    """The JSON files that it was imported with, by name, so that an export loses none of their fields."""

    @cached_property
    def shapes(self) -> dict[Part, tuple[int, ...]]:
        """Every part that the trainer's model has."""
        with torch.device("meta"):
            tensors = list(placed_tensors(self.build()))
        shapes = {}
        for placed in tensors:
            shape = placed.sharding.shape
            if placed.sharding.is_expert:
                shapes.update({Part(placed.key, expert): shape[1:] for expert in range(shape[0])})
            else:
                shapes[Part(placed.key)] = shape
        return shapes

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def build(self) -> GPTModel:
        """In fp32, for one process, with no weights yet."""
        config = arguments.core_transformer_config_from_args(self.args)
        config.perform_initialization, config.use_cpu_initialization = False, True
        return _gpt.build_model(self.args, self.vocab_size, config).eval()


def settings(flags: Mapping[str, Any]) -> Namespace:
    """`flags`, by field name, checked and completed as those of a run on one process."""
    args = validation.read(["--skip-train", "--micro-batch-size", "1"])
    args.rank, args.world_size = 0, 1
    vars(args).update({"tokenizer_type": "NullTokenizer", "vocab_size": 1}, **flags)
    for declared, _ in options(*validation.FLAG_GROUPS):
        kinds, value = _NUMBERS.get(declared.type, object), getattr(args, declared.name)
        if not (isinstance(value, kinds) or (value is None and declared.default is None)):
            raise UserError(f"{declared.name} = {value!r} is of the wrong type")
    args.seq_length = args.seq_length or min(args.max_position_embeddings or 1, _LONGEST_DEFAULT_SAMPLE)
    return validation.validate(args)


def require_same_tensors(where: object, expected: Mapping[Any, Any], found: Mapping[Any, Any]) -> None:
    """Both map names to shapes. No weight may be dropped, and none left to chance."""
    kinds = (
        [f"{name} is missing" for name in expected if name not in found],
        [f"{name} has no place in the model" for name in found if name not in expected],
        [
            f"{name} has shape {tuple(found[name])}, not {tuple(shape)}"
            for name, shape in expected.items()
            if name in found and tuple(found[name]) != tuple(shape)
        ],
    )
    if problems := [line for kind in kinds for line in _first_few(kind)]:
        opening = f"The weights in {where} are not those of the model that its settings describe:"
        raise UserError("\n  - ".join([opening, *problems]))


def _first_few(lines: list[str]) -> list[str]:
    return lines[:_LISTED] + [f"and {len(lines) - _LISTED} more like that"] * (len(lines) > _LISTED)


def in_shards(tensors: Iterable[tuple[T, Tensor]], limit: int) -> Iterator[dict[T, Tensor]]:
    """Runs of at most `limit` bytes, or of one larger tensor. Each is emptied when the next is asked for."""
    shard: dict[T, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard.clear()
            size = 0
        # Views of one tensor cannot be saved side by side, and would keep all of it alive.
        is_alone = tensor.nbytes > limit
        shard[name] = tensor.contiguous() if is_alone else tensor.clone(memory_format=torch.contiguous_format)
        size += tensor.nbytes
        del tensor
    yield shard


def note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr, flush=True)
