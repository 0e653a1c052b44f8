"""Writes the files of one checkpoint where they are told to go. The caller stages and publishes them."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from megatron.core._base.errors import Problems, UserError
from megatron.core.dist_checkpointing import _format
from megatron.core.dist_checkpointing._ranks import is_first_rank, on_every_rank, on_first_rank
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor


def write_state(state: Mapping[Any, Any], folder: Path, failure: str, whole: bool = True) -> None:
    """Write `state` into a new folder, on all ranks. With `whole`, no tensor may be saved in part."""
    from megatron.core.dist_checkpointing import _tensors

    encoder = _format.Encoder()
    shares = on_every_rank(failure, lambda: _json_share(state, encoder))
    tensors = [leaf for leaf in _format.sharded_leaves(state) if isinstance(leaf, ShardedTensor)]
    if is_first_rank():
        tensors += [_format.as_sharded(key, tensor) for key, tensor in encoder.tensors.items()]
    written = [tensor for tensor in tensors if _format.is_main_copy(tensor)]

    def write_json() -> None:
        common = {"state": shares[0].state, "objects": _join(shares, whole)}
        folder.mkdir(parents=True)
        (folder / _format.COMMON_FILE).write_text(json.dumps(common, indent=1, allow_nan=False), "utf-8")
        (folder / _format.MARKER_FILE).write_text(json.dumps(_format.MARKER, indent=1), "utf-8")

    on_first_rank(failure, write_json)
    _tensors.write(tensors, written, folder, whole=whole, failure=failure)


class _Share(NamedTuple):
    """Holds what one rank has for `common.json`."""

    state: Any
    plain_tensors: list[str]
    objects: list[ShardedObject]
    """With their data encoded."""


def _json_share(state: Mapping[Any, Any], encoder: _format.Encoder) -> _Share:
    if not isinstance(state, Mapping):
        raise UserError(f"the state has to be a dict, not a {type(state).__name__}")
    common = encoder.common(state)
    objects = [
        replace(leaf, data=encoder.object(leaf))
        for leaf in _format.sharded_leaves(state)
        if isinstance(leaf, ShardedObject)
    ]
    if encoder.problems:
        raise Problems(encoder.problems)
    return _Share(common if is_first_rank() else None, list(encoder.tensors), objects)


def _join(shares: list[_Share], whole: bool) -> dict[str, Any]:
    """Name the sharded objects of all ranks, and refuse state that would be lost or ambiguous."""
    lost = {key for share in shares for key in share.plain_tensors} - set(shares[0].plain_tensors)
    problems = [
        f"{key.removeprefix(_format.PLAIN_TENSOR_PREFIX)} is a plain tensor that rank 0 lacks; "
        "make it a ShardedTensor"
        for key in sorted(lost)
    ]
    objects = [leaf for share in shares for leaf in share.objects]
    written = [leaf for leaf in objects if _format.is_main_copy(leaf)]
    problems += [
        f"{name} has {count} copies with replica_id 0"
        for name, count in Counter(map(_format.object_name, written)).items()
        if count > 1
    ]
    counts = Counter(leaf.key for leaf in written)
    for leaf in objects:
        if whole and counts[leaf.key] < (total := math.prod(leaf.global_shape)):
            problems.append(f"{leaf.key} has {counts[leaf.key]} of its {total} elements with replica_id 0")
    if problems:
        raise Problems(problems)
    return {_format.object_name(leaf): leaf.data for leaf in written}
