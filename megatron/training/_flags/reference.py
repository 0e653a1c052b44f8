"""The flag reference as Markdown: `python -m megatron.training._flags.reference > docs/flags.md`."""

from collections.abc import Iterable, Iterator

from megatron.training._flags import others
from megatron.training._flags.command_line import describe, sections
from megatron.training._flags.validation import FLAG_GROUPS

_HEAD = """# Flags of pretrain_gpt.py

`make docs` generates this page from the config dataclasses. `--a=b` works, the last of a repeated flag wins,
and any flag that is not on this page is an error.
"""


def page() -> Iterator[str]:
    yield _HEAD
    for title, members in sections(FLAG_GROUPS):
        yield from _table(title, "Meaning", ((o.flags, describe(field, o)) for field, o in members))
    yield from _table("Accepted, with no effect", "Why", ((f, why) for why, f in others.NO_EFFECT.items()))
    yield from _table("Refused", "Instead", (([flag], way) for flag, way in others.REFUSED.items()))


def _table(title: str, column: str, rows: Iterable[tuple[Iterable[str], str]]) -> Iterator[str]:
    yield f"## {title}\n\n| Flag | {column} |\n|---|---|"
    for flags, text in rows:
        plain = text.translate({ord(mark): "\\" + mark for mark in "|*<"})
        yield f"| {', '.join(f'`{flag}`' for flag in flags)} | {plain} |"
    yield ""


if __name__ == "__main__":
    print("\n".join(page()), end="")
