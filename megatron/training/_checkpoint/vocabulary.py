"""Whether a checkpoint's ids mean what the run's do, and the rows of tokens that fine-tuning adds."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megatron.core import parallel_state
from megatron.core._base.errors import UserError
from megatron.core._parallel import comm
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.tokenizers import MegatronTokenizer
from megatron.training import global_vars
from megatron.training._checkpoint import saved_flags
from megatron.training._checkpoint.editing import in_its_shape
from megatron.training._flags.tokenizer import TokenizerConfig
from megatron.training.tokenizer import build_tokenizer

_EMBEDDING = "embedding.word_embeddings.weight"


class Comparison(NamedTuple):
    problem: str | None = None
    change: str | None = None
    """One that only a new run may make."""
    first_new_row: int | None = None


def compare(state: Mapping[str, Any], folder: Path, tensors: Mapping[str, Any], new_run: bool) -> Comparison:
    """Compare the run's tokenizer with the checkpoint's. `tensors` are the shapes that it stores."""
    ours: MegatronTokenizer | None = global_vars.running.get("tokenizer")
    if ours is None:
        return Comparison()
    tokens = ours.vocab_size
    rows = tensors[_EMBEDDING].shape[0] if _EMBEDDING in tensors else tokens
    their_tokens, their_checksum = recorded(state, folder)
    old = min(their_tokens or tokens, rows)
    if tokens < old or (tokens > old and not new_run):
        return Comparison(f"The vocabulary has {tokens} tokens now and {old} in the checkpoint.")
    if their_checksum and ours.checksum(their_tokens) not in (None, their_checksum):
        return Comparison(
            "The tokenizer has another vocabulary than the checkpoint's, so the same ids would mean other "
            "text. Give no tokenizer flags, with --use-checkpoint-args, to take the checkpoint's own."
        )
    if tokens > old:
        return Comparison(None, f"{tokens - old} tokens are new, and start at the mean of the old ones.", old)
    if tokens < rows and new_run:  # Published models pad their embeddings too.
        return Comparison(
            None, f"The tokenizer has {tokens} tokens, so the last of the {rows} embeddings are left out."
        )
    return Comparison()


def recorded(state: Mapping[str, Any], folder: Path) -> tuple[int | None, str | None]:
    """Give the size and checksum of the checkpoint's vocabulary: as recorded, or from its tokenizer."""
    if "vocabulary" in state or not state["tokenizer"]:
        return state["vocab_size"], state.get("vocabulary")
    flags = saved_flags.tokenizer_flags(state, folder)
    with suppress(UserError):  # Its library is missing, or it is code that was not trusted.
        theirs = build_tokenizer(TokenizerConfig(**flags, trust_remote_code=False))
        return theirs.vocab_size, theirs.checksum()
    return state["vocab_size"], None


def with_any_rows(weights: Sequence[ShardedTensor]) -> list[ShardedTensor]:
    """Ask for the vocabulary's tables whatever rows are stored, once `compare` has found no problem."""

    def flexible(tensor: ShardedTensor) -> ShardedTensor:
        return replace(tensor, sharding=replace(tensor.sharding, takes_any_rows=True))

    return [flexible(tensor) if tensor.sharding.is_vocabulary else tensor for tensor in weights]


def start_new_rows(weights: Sequence[ShardedTensor], first_new_row: int) -> None:
    """Set them to the mean of the old rows, so that new tokens take little probability from those."""
    for tensor in (tensor for tensor in weights if tensor.sharding.is_vocabulary):
        with in_its_shape(tensor) as table:
            old, new = [], []
            for piece in tensor.sharding.pieces():
                rows, kept = table[piece.local], max(first_new_row - piece.in_whole[0].start, 0)
                old.append(rows[:kept].sum(0, dtype=torch.float64))
                new.append(rows[kept:])
            total = sum(old, table.new_zeros(table.shape[1], dtype=torch.float64))
            mean = comm.all_reduce(total, parallel_state.default_groups().tp) / first_new_row
            for rows in new:
                rows.copy_(mean)
