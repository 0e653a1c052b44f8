"""The user's names and tokens as plain text, for the terminal and the page."""

import shutil
import sys
from collections.abc import Iterator, Sequence

ABSENT = "-"
_GAP = "   "
_LEAST_COLUMNS = 120


def printable(text: str) -> str:
    """Spell out control and invisible characters, and bytes that were not UTF-8, as Python does."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def show(lines: Sequence[str]) -> None:
    """Print them, whatever they hold and whatever the terminal can encode."""
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Align the cells. Columns that do not fit the terminal go on below, behind the first one again."""
    columns = [[printable(cell) for cell in column] for column in zip(*rows, strict=True)]
    widths = [max(map(len, column)) for column in columns]
    room = max(shutil.get_terminal_size().columns, _LEAST_COLUMNS) - widths[0]
    blocks: list[list[int]] = [[]]
    for number in range(1, len(columns)):
        if blocks[-1] and sum(widths[n] + len(_GAP) for n in [*blocks[-1], number]) > room:
            blocks.append([])
        blocks[-1].append(number)
    for block in blocks:
        for row, name in enumerate(columns[0]):
            cells = [name.ljust(widths[0]), *(columns[n][row].rjust(widths[n]) for n in block)]
            yield _GAP.join(cells).rstrip()
        yield ""
