"""A mapping that compiled code can write to."""

from collections.abc import Hashable, Iterator, MutableMapping
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Sealed:
    """Stands for `value` in a key. Compiled code passes it on unopened, and is not specialised on it."""

    def __init__(self, value: Hashable) -> None:
        self.value = value


class Journal(MutableMapping[K, V]):
    """Writing only chains an entry to the earlier ones, and looks neither at them nor at the key.

    `torch.compile` specialises a write to a dict on the key and on the keys that are there, so each layer
    would need a graph of its own.
    """

    def __init__(self) -> None:
        self._contents: dict[K, V] = {}
        self._newest: tuple[K, V, Any] | None = None

    def __setitem__(self, key: K, value: V) -> None:
        self._newest = key, value, self._newest

    def __getitem__(self, key: K) -> V:
        return self._settled()[key]

    def __delitem__(self, key: K) -> None:
        del self._settled()[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._settled())

    def __len__(self) -> int:
        return len(self._settled())

    def _settled(self) -> dict[K, V]:
        entries = []
        while self._newest is not None:
            key, value, self._newest = self._newest
            entries.append((key, value))
        for key, value in reversed(entries):
            self._contents[_opened(key)] = value
        return self._contents


def _opened(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(_opened(part) for part in key)
    return key.value if isinstance(key, Sealed) else key
