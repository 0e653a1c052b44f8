"""How context-parallel ranks see each other's keys: what `cp_comm_type` asks for, and what runs."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron.core.transformer._features import as_list

if TYPE_CHECKING:
    from megatron.core.transformer.transformer_config import TransformerConfig

RING, ALL_TO_ALL, ALL_GATHER = "p2p", "a2a", "all_gather"


def exchange_of(c: "TransformerConfig", layer_number: int) -> str:
    """Return the kind that runs in a layer. Those of multi-token prediction begin the list again."""
    asked = _asked(c)
    kind = asked[(layer_number - 1) % c.num_layers % len(asked)]
    return RING if _obstacle(c, kind) else kind


def notes(c: "TransformerConfig") -> Iterator[str]:
    """Yield a line for each way in which the run differs from what was asked for."""
    if c.context_parallel_size == 1:
        return
    asked = _asked(c)
    if len(asked) not in (1, c.num_layers):
        treatment = "the list is repeated" if len(asked) < c.num_layers else "the rest are not used"
        yield f"--cp-comm-type has {len(asked)} values for {c.num_layers} layers; {treatment}"
    for kind in dict.fromkeys(asked[: c.num_layers]):
        if reason := _obstacle(c, kind):
            yield f"--cp-comm-type {kind} {reason}; the ring ({RING}) runs instead"


def _asked(c: "TransformerConfig") -> list[str]:
    return [ALL_GATHER if kind == "allgather" else kind for kind in as_list(c.cp_comm_type or RING)]


def _obstacle(c: "TransformerConfig", kind: str) -> str | None:
    if kind == "a2a+p2p":
        return "is not implemented"
    if kind not in (RING, ALL_TO_ALL, ALL_GATHER):
        return f"is none of {RING}, {ALL_TO_ALL} and {ALL_GATHER}"
    groups, cp = max(c.num_query_groups // c.tensor_model_parallel_size, 1), c.context_parallel_size
    if kind == ALL_TO_ALL and groups % cp:
        return f"cannot split a rank's key heads ({groups}) over --context-parallel-size {cp}"
    return None
