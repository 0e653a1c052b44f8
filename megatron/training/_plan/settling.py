"""What a run turns on by itself, given its nodes, and the line for each feature that is on or can't apply."""

from collections.abc import Iterator

from megatron.training._flags.args import FLAG_GROUPS, Args


def settle(args: Args) -> list[str]:
    """Change checked flags, whose `_nodes` are known, and list the lines to print."""
    return list(_remarks(args))


def _remarks(args: Args) -> Iterator[str]:
    classes = (cls for group in FLAG_GROUPS for cls in group.__mro__)
    for remark in dict.fromkeys(remark for cls in classes for remark in vars(cls).get("_remarks", ())):
        yield from remark(args)
