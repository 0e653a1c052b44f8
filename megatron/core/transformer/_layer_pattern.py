"""The small language of `--moe-layer-freq`: a number, or a 0/1 list such as `([0]*3+[1]*58)`."""

import ast
import re
from collections.abc import Iterator, Sequence

MAX_LAYERS = 100_000
_EXPECTED = "give a whole number, or a list of 0 and 1 such as [0]*3+[1]*58"


def parse_layer_freq(text: str) -> int | list[int]:
    """Read the expression without running it. Raises ValueError."""
    text = text.strip("'\" ")
    if not re.fullmatch(r"[\d\[\](),+* ]+", text):
        raise ValueError(_EXPECTED)
    try:
        return _value(ast.parse(text, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(_EXPECTED) from None


def list_problems(flag: str, entries: Sequence[int], num_layers: int) -> Iterator[str]:
    """Yield a message unless the list has a 0 or a 1 for each layer."""
    if len(entries) != num_layers or not set(entries) <= {0, 1}:
        yield (
            f"{flag} has {len(entries)} entries with values {sorted(set(entries))}; "
            f"give one 0 or 1 for each of --num-layers {num_layers}."
        )


def _value(node: ast.expr) -> int | list[int]:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.List(elts=elements):
            values = [_value(element) for element in elements]
            if all(isinstance(value, int) for value in values):
                return [value for value in values if isinstance(value, int)]
        case ast.BinOp(left=left, op=op, right=right):
            match _value(left), op, _value(right):
                case list(first), ast.Add(), list(second):
                    return first + second
                case (list(items), ast.Mult(), int(times)) | (int(times), ast.Mult(), list(items)):
                    if max(len(items), 1) * times > MAX_LAYERS:
                        raise ValueError(f"the list may have at most {MAX_LAYERS} entries")
                    return items * times
                case int(a), ast.Add() | ast.Mult(), int(b):
                    return a + b if isinstance(op, ast.Add) else a * b
    raise ValueError(_EXPECTED)
