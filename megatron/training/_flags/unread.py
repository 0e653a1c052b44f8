"""Flags that were typed, but that the run would not read."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from megatron.core._base.options import Option, options
from megatron.core.transformer._features import as_list
from megatron.training._flags.args import Args


class _Witness:
    """Stands in for the flags, and remembers which of them were looked at."""

    def __init__(self, flags: Any) -> None:
        self._flags = flags
        self.seen: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        self.seen[name] = getattr(self._flags, name)
        return self.seen[name]


def problems(c: Args, groups: Sequence[type]) -> Iterator[str]:
    """Refuse each of them, unless its value is the one in effect."""
    line = c._line
    is_declared_dense = "num_moe_experts" in line.given and not c.num_moe_experts
    for field, declared in options(*groups):
        if field.name not in line.given or declared.when is None or declared.tolerated:
            continue
        typed, witness = getattr(line.values, field.name), _Witness(c)
        if declared.when(witness) or _is_in_effect(typed, field, declared, c):
            continue
        if is_declared_dense and "num_moe_experts" in witness.seen:  # --num-experts 0 sets the others aside.
            continue
        given = [declared.flags[0]] if isinstance(typed, bool) else [declared.flags[0], *as_list(typed)]
        causes = " and ".join(_states(witness.seen, groups))
        yield f"{' '.join(map(str, given))} would have no effect, as {causes}. Change that, or drop it."


def _is_in_effect(typed: Any, field: dataclasses.Field[Any], declared: Option, c: Args) -> bool:
    if declared.derive and declared.derive(c) is not None:
        return typed == declared.derive(c)
    return getattr(c, field.name) == field.default


def _states(seen: dict[str, Any], groups: Sequence[type]) -> Iterator[str]:
    for field, declared in options(*groups):
        if field.name not in seen:
            continue
        flag, value = declared.flags[0], seen[field.name]
        if value is None or isinstance(value, bool):
            yield f"{flag} is not given" if value == field.default else f"{flag} is given"
        else:
            yield f"{flag} is {value}"
