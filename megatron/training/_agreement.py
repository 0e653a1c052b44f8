"""The check that all ranks were given the same settings and data."""

from collections.abc import Mapping
from typing import Any

from megatron.core._base.errors import UserError
from megatron.core._parallel import comm


def require_agreement(settings: Mapping[str, Any], way_out: str) -> None:
    """Compare them on all ranks, which would otherwise hang, or train on silently. It is a collective."""
    first, *rest = comm.all_gather_objects(dict(settings), comm.world())
    for rank, theirs in enumerate(rest, 1):
        differing = [name for name in first | theirs if first.get(name) != theirs.get(name)]
        lines = [
            f"{name} is {first.get(name)} on rank 0 and {theirs.get(name)} on rank {rank}."
            for name in differing
        ]
        if lines:
            raise UserError("\n  ".join(["The ranks disagree:", *lines, way_out]))
