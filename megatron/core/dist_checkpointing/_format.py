"""The JSON side of a checkpoint: the marker that names the format, and everything that is not a tensor.

docs/checkpoint-format.md specifies it. Whatever version 1 wrote has to stay readable.
"""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from megatron.core._base.errors import UserError
from megatron.core._base.sharding import Sharding
from megatron.core.dist_checkpointing import _python_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

VERSION = 1
MARKER_FILE = "metadata.json"
COMMON_FILE = "common.json"
MARKER = {
    "format": "megatron-moe",
    "format_version": VERSION,
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
}
PLAIN_TENSOR_PREFIX = "$common/"
_TAGS = ("$dict", "$tuple", "$float", "$tensor", "$python")
_NOTHING_COMMON: Any = object()

Sharded = ShardedTensor | ShardedObject


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is unreadable ({error})") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is unreadable (not a JSON object)")
    return content


def refuse_other_formats(folder: Path) -> None:
    """Raise if `folder` holds NVIDIA's checkpoint or a later version of ours. Damage is not judged here."""
    try:
        marker = read_json(folder / MARKER_FILE)
    except UserError:
        marker = {}
    if "format" in marker or (folder / COMMON_FILE).exists():
        version = marker.get("format_version")
        if isinstance(version, int) and version > VERSION:
            raise UserError(
                f"{folder} is in checkpoint format version {version}, and this release reads up to version "
                f"{VERSION}. Upgrade megatron-moe."
            )
    elif kind := marker.get("sharded_backend") or _nvidia_kind(folder):
        raise UserError(
            f"{folder} is a checkpoint of NVIDIA's Megatron-LM (its `{kind}` format), which this release "
            "neither loads nor overwrites. Import it with `megatron convert`, or give another folder."
        )


def _nvidia_kind(folder: Path) -> str | None:
    """Name NVIDIA's format by the files alone."""
    if (folder / "common.pt").exists():
        return "torch_dist"
    return "torch" if any(folder.glob("mp_rank_*")) else None


def check_marker(folder: Path) -> None:
    refuse_other_formats(folder)
    marker = read_json(folder / MARKER_FILE)
    if marker.get("format") != MARKER["format"] or marker.get("format_version") != VERSION:
        raise UserError(f"{folder / MARKER_FILE} does not describe a megatron-moe checkpoint")


def sharded_leaves(node: Any) -> Iterator[Sharded]:
    if isinstance(node, Sharded):
        yield node
    elif isinstance(node, Mapping | list | tuple):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from sharded_leaves(child)


def is_main_copy(leaf: Sharded) -> bool:
    """Tell whether this is the copy that gets written."""
    return not any(leaf.replica_id) if isinstance(leaf.replica_id, tuple) else leaf.replica_id == 0


def as_sharded(key: str, tensor: Tensor) -> ShardedTensor:
    """Describe a plain tensor as the only part of itself."""
    return ShardedTensor(key, tensor, Sharding(tuple(tensor.shape)))


def object_name(leaf: ShardedObject) -> str:
    offset, shape = (".".join(map(str, values)) for values in (leaf.global_offset, leaf.global_shape))
    return f"{leaf.key}/shard_{offset}_{shape}"


class Encoder:
    """Turns state into strict JSON, leaving out sharded leaves and the containers that hold only those."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        """The plain tensors met, by the keys that stand for them."""
        self.problems: list[str] = []

    def common(self, state: Mapping[Any, Any]) -> Any:
        encoded = self._encode(state, "state", json_only=False)
        return {} if encoded is _NOTHING_COMMON else _plain(encoded)

    def object(self, leaf: ShardedObject) -> Any:
        return _plain(self._encode(leaf.data, leaf.key, json_only=True))

    def _encode(self, node: Any, path: str, json_only: bool) -> Any:
        if isinstance(node, float) and not math.isfinite(node):
            return {"$float": str(float(node))}
        if node is None or isinstance(node, str | int | float):
            return node
        if isinstance(node, Sharded) and not json_only:
            return _NOTHING_COMMON
        if isinstance(node, Tensor) and not json_only:
            self.tensors[PLAIN_TENSOR_PREFIX + path] = node
            return {"$tensor": PLAIN_TENSOR_PREFIX + path}
        if isinstance(node, Mapping):
            items = {key: self._encode(value, f"{path}[{key!r}]", json_only) for key, value in node.items()}
            items = {key: value for key, value in items.items() if value is not _NOTHING_COMMON}
            if node and not items:
                return _NOTHING_COMMON
            if all(isinstance(key, str) and key not in _TAGS for key in items):
                return items
            return {"$dict": [[self._encode(k, f"a key of {path}", True), v] for k, v in items.items()]}
        if isinstance(node, list | tuple):
            values = [self._encode(value, f"{path}[{i}]", json_only) for i, value in enumerate(node)]
            if node and all(value is _NOTHING_COMMON for value in values):
                return _NOTHING_COMMON
            values = [None if value is _NOTHING_COMMON else value for value in values]
            return values if isinstance(node, list) else {"$tuple": values}
        try:
            kind, content = _python_values.take_apart(node)
        except ValueError as error:
            self.problems.append(f"{path} {error}")
            return None
        return {"$python": kind, "$content": self._encode(content, path, json_only=True)}


def _plain(encoded: Any) -> Any:
    """Drop subclasses of str and int, such as enums, which might not survive the trip to other ranks."""
    return json.loads(json.dumps(encoded))


def decode(node: Any, tensor: Callable[[str], Tensor]) -> Any:
    """Undo `Encoder`, with `tensor(key)` in place of each plain tensor."""
    match node:
        case {"$float": text}:
            return float(text)
        case {"$tensor": key}:
            return tensor(key)
        case {"$tuple": values}:
            return tuple(decode(values, tensor))
        case {"$dict": pairs}:
            return dict(decode(pairs, tensor))
        case {"$python": kind, "$content": content}:
            return _python_values.put_together(kind, decode(content, tensor))
        case dict():
            return {key: decode(value, tensor) for key, value in node.items()}
        case list():
            return [decode(value, tensor) for value in node]
    return node


def merge(common: Any, request: Any, value: Callable[[Sharded], Any]) -> Any:
    """Return `common`, with `value(leaf)` wherever `request` has a sharded leaf."""
    if isinstance(request, Sharded):
        return value(request)
    if not any(sharded_leaves(request)):
        return common
    if isinstance(request, Mapping):
        found = common if isinstance(common, dict) else {}
        asked = {key: child for key, child in request.items() if any(sharded_leaves(child))}
        return found | {key: merge(found.get(key), child, value) for key, child in asked.items()}
    pairs = itertools.zip_longest(common if isinstance(common, list | tuple) else (), request)
    values = [merge(stored, child, value) for stored, child in pairs]
    return values if isinstance(request, list) else tuple(values)
