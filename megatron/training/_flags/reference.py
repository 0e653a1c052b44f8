"""The flag reference as Markdown: `python -m megatron.training._flags.reference > docs/flags.md`."""

from collections.abc import Iterable, Iterator, Sequence

from megatron.core._base.options import options
from megatron.training._flags import absent
from megatron.training._flags.args import FLAG_GROUPS
from megatron.training._flags.command_line import describe, sections
from megatron.training._flags.no_effect import NoEffectFlags, RefusedFlags
from megatron.training._flags.settings_file import SettingsFileFlags

_HEAD = """# Flags of pretrain_gpt.py

Look up a flag of training here, or with `megatron pretrain --help`. `--a=b` works, the last of a repeated
flag wins, and any flag that is not on this page is an error. So is a value that the run would not read, such
as `--rotary-base` without rotary positions; `--num-experts 0` sets the MoE flags aside. A flag's role says
[what a change of it means to a checkpoint](checkpoints.md#what-may-change). `make docs` generates this page
from the config dataclasses.
"""


def page() -> Iterator[str]:
    yield _HEAD
    for title, members in sections((SettingsFileFlags, *FLAG_GROUPS)):
        rows = (
            (declared.flags, declared.role.value, describe(field, declared)) for field, declared in members
        )
        yield from _table(title, ["Role", "Meaning"], rows)
    by_reason: dict[str, list[str]] = {}
    for _, declared in options(NoEffectFlags):
        by_reason.setdefault(declared.help, []).extend(declared.flags)
    yield from _table("Accepted, with no effect", ["Why"], ((flags, why) for why, flags in by_reason.items()))
    refused = ((declared.flags, declared.help) for _, declared in options(RefusedFlags))
    lacking: dict[str, list[str]] = {}
    for pattern, way_out in absent.WAY_OUT.items():
        lacking.setdefault(way_out, []).append(pattern)
    yield from _table("Refused", ["Instead"], [*refused, *((flags, why) for why, flags in lacking.items())])


def _table(title: str, columns: Sequence[str], rows: Iterable[Sequence[Sequence[str]]]) -> Iterator[str]:
    yield f"## {title}\n\n| Flag | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}"
    escapes = {ord(mark): "\\" + mark for mark in "|*<"}
    for flags, *texts in rows:
        cells = [", ".join(f"`{flag}`" for flag in flags), *(str(text).translate(escapes) for text in texts)]
        yield f"| {' | '.join(cells)} |"
    yield ""


if __name__ == "__main__":
    print("\n".join(page()), end="")
