"""A batch of a corpus's rows, in any format, and the checks that every row passes."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from megatron.core._base.errors import UserError

BATCH_SIZE = 1 << 18
"""Roughly, in characters or bytes."""
NOT_UTF8 = "not UTF-8 text (save the file as UTF-8)"

Record = dict[str, Any]
Row = Record | str | UserError
"""A record, a line of JSON that holds one, or the reason why there is none."""


@dataclass
class Rows:
    """Holds consecutive rows of one file. Parsing is a step of its own, so that workers can share it."""

    path: str
    unit: str
    """What the numbers count, from 1: "line" or "row"."""
    numbered: list[tuple[int, Row]] = field(default_factory=list)
    bytes_done: int = 0
    """How much of the file these rows and the earlier ones take up."""

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"

    def convert(self, function: Callable[[Record], Any]) -> list[Any]:
        """Apply `function` to each record. A bad row's result is its UserError, which says where it is."""
        results: list[Any] = []
        for number, row in self.numbered:
            try:
                results.append(function(record_of(row)))
            except UserError as error:
                results.append(UserError(f"{self.place(number)}: {error}."))
        return results


def record_of(row: Row) -> Record:
    if isinstance(row, UserError):
        raise row
    if isinstance(row, dict):
        return row
    if not is_unicode(row):
        raise UserError(NOT_UTF8)
    if row.startswith("["):
        raise UserError(
            "expected a JSON object, not a JSON array (put each of its items on a line of its own)"
        )
    try:
        record = json.loads(row, strict=False)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise UserError(f"not one JSON object on one line ({reason})") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"JSON that cannot be read ({error})") from None
    if not isinstance(record, dict):
        raise UserError(f"expected a JSON object, in braces, not {row[:40]}")
    return record


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def quoted(value: Any) -> str:
    """Show the start of a value in a message. A table's cell may be of a type that JSON lacks."""
    if value is None or isinstance(value, str | int | float | list | dict):
        return json.dumps(value, default=repr)[:40]
    return repr(value)[:40]
