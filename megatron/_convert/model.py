"""What passes from a loader to a saver: a model's config, and its weights to be read one at a time."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from megatron._convert.tokenizer import Tokenizer
from megatron.core._base.errors import UserError
from megatron.core._base.sharding import Placed, placed_tensors
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt._builder import build_model
from megatron.core.models.gpt._config import GPTConfig
from megatron.core.transformer.moe import _sinkhorn_offsets

T = TypeVar("T")
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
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
    config: GPTConfig
    vocab_size: int
    """Rows of the embedding, which may be more than the tokenizer has tokens."""
    read: Callable[[Part], Tensor]
    tokenizer: Tokenizer
    hugging_face: dict[str, Any] = field(default_factory=dict)
    """The JSON files that it was imported with, by name, so that an export loses none of their fields."""
    seq_length: int | None = None
    """That it was trained on, if that is known."""

    @cached_property
    def _outline(self) -> list[Placed]:
        with torch.device("meta"):
            return list(placed_tensors(self.build()))

    @cached_property
    def buffers(self) -> set[Part]:
        """List the parts that no optimizer moves, such as the routers' offsets."""
        return {Part(placed.key) for placed in self._outline if not isinstance(placed.tensor, nn.Parameter)}

    @cached_property
    def shapes(self) -> dict[Part, tuple[int, ...]]:
        """Give the shape of every part that the trainer's model has."""
        shapes = {}
        for placed in self._outline:
            shape = placed.sharding.shape
            if placed.sharding.is_expert:
                shapes.update({Part(placed.key, expert): shape[1:] for expert in range(shape[0])})
            else:
                shapes[Part(placed.key)] = shape
        return shapes

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def with_absent_offsets(self, present: Collection[str]) -> "Model":
        """Read Sinkhorn's offsets as zero if their keys are not `present`, as in Megatron's checkpoints."""

        def read(part: Part) -> Tensor:
            is_absent = is_optional(part.key) and part.key not in present
            return torch.zeros(self.shapes[part]) if is_absent else self.read(part)

        return replace(self, read=read)

    def build(self) -> GPTModel:
        """Build it in fp32, for one process, with no weights yet and no padding."""
        config = replace(
            self.config,
            make_vocab_size_divisible_by=1,
            perform_initialization=False,
            use_cpu_initialization=True,
        )
        return build_model(config.with_vocabulary(self.vocab_size)).eval()


def is_optional(key: object) -> bool:
    return str(key).endswith(_sinkhorn_offsets.NAME)


def require_same_tensors(
    where: object, expected: Mapping[Any, Any], found: Mapping[Any, Any], may_lack_offsets: bool = True
) -> None:
    """Refuse weights that would be dropped or left to chance. Both mappings give shapes by name."""
    needed = [name for name in expected if not (may_lack_offsets and is_optional(name))]
    kinds = (
        [f"{name} is missing" for name in needed if name not in found],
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
    if len(lines) <= _LISTED:
        return lines
    return [*lines[:_LISTED], f"and {len(lines) - _LISTED} more like that"]


def in_shards(tensors: Iterable[tuple[T, Tensor]], limit: int) -> Iterator[dict[T, Tensor]]:
    """Yield runs of at most `limit` bytes, or of one larger tensor.

    Each is emptied when the next is asked for.
    """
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
