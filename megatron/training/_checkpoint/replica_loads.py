"""The experts' loads in the last step. The next step's replicas follow from them, and so do its last bits."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megatron.core import parallel_state
from megatron.core._parallel import comm
from megatron.core._step.replicas import ChunkReplicas

KEY = "expert_loads"


def of(model: Sequence[Any]) -> dict[str, list[int]]:
    """Collect those of all pipeline stages. Only layers with spare slots have any."""
    here = {key: loads for replicas in _of_chunks(model) for key, loads in replicas.last_loads().items()}
    stages = comm.all_gather_objects(here, parallel_state.default_groups().pp)
    return {key: loads for stage in stages for key, loads in stage.items()}


def restore(model: Sequence[Any], state: Mapping[str, Any]) -> None:
    for replicas in _of_chunks(model):
        replicas.restore(state.get(KEY, {}))


def _of_chunks(model: Sequence[Any]) -> Iterator[ChunkReplicas]:
    return (child for chunk in model for child in chunk.children() if isinstance(child, ChunkReplicas))
